/** A box may write to the synced folder, so no Python on the laptop may start there and import from it. */
import { mkdtempSync, realpathSync, rmSync, writeFileSync } from "node:fs";
import { homedir, tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, test, vi } from "vitest";
import { reportFailure } from "../src/failures.js";
import { execute, NotInstalled } from "../src/program.js";
import { Scripts } from "../src/scripts.js";
import { Terminals } from "../src/terminals.js";

const folder = realpathSync(mkdtempSync(join(tmpdir(), "gpuext-")));
afterAll(() => rmSync(folder, { recursive: true }));

function editor() {
  writeFileSync(join(folder, "train.py"), "");
  const uri = { scheme: "file", fsPath: join(folder, "train.py") };
  return {
    ProcessExecution: vi.fn(),
    Task: class {},
    TaskScope: {},
    ThemeIcon: class {},
    tasks: { executeTask() {} },
    workspace: { getWorkspaceFolder: () => ({ uri: { fsPath: folder } }), asRelativePath: () => "train.py" },
    window: {
      terminals: [],
      createTerminal: vi.fn(() => ({ show() {} })),
      activeTextEditor: { document: { uri, languageId: "python", save() {} } },
      showErrorMessage: (_: string, install: string) => install,
    },
  };
}

test("the hub is started from the home folder", async () => {
  const { stdout } = await execute([process.execPath, "-p", "process.cwd()"]);
  expect(stdout.trim()).toBe(realpathSync(homedir()));
});

test("so are a terminal and a script", async () => {
  const [vscode, session] = [editor(), { id: "s", box_id: "b", folder }];
  const hub = { start: () => ({ command: ["python", "-m", "jupyter_gpuext"] }) };
  const [ui, sessions] = [{ vscode } as never, { all: () => [session] } as never];
  const terminals = new Terminals(ui, hub as never, sessions, {} as never);
  expect(await terminals.options(session as never)).toMatchObject({ shellPath: "python", cwd: homedir() });
  await new Scripts(ui, sessions, {} as never, terminals, join(folder, "tickets")).runFile();
  const shellArgs = ["-m", "jupyter_gpuext", "editor", "script", expect.any(String), "s", "./train.py"];
  expect(vscode.window.createTerminal.mock.calls).toMatchObject([[{ shellPath: "python", shellArgs, cwd: homedir() }]]);
});

test("so is pip", async () => {
  const vscode = editor();
  await reportFailure({ vscode } as never, new NotInstalled("python"), folder);
  expect(vscode.ProcessExecution.mock.calls).toEqual([["python", expect.arrayContaining(["pip"]), { cwd: homedir() }]]);
});
