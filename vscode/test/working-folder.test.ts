/** A box may write to the synced folder, so no Python on the laptop may start there and import from it. */
import { mkdtempSync, realpathSync, rmSync, writeFileSync } from "node:fs";
import { homedir, tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, test, vi } from "vitest";
import { reportFailure } from "../src/failures.js";
import { execute, NotInstalled } from "../src/program.js";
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
    workspace: { getWorkspaceFolder: () => ({ uri: { fsPath: folder } }) },
    window: {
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
  const terminals = new Terminals({ vscode } as never, hub as never, { all: () => [session] } as never, {} as never);
  expect(await terminals.options(session as never)).toMatchObject({ shellPath: "python", cwd: homedir() });
  await terminals.runFile();
  const words = ["-m", "jupyter_gpuext", "shell", "s", "--", "python", "./train.py"];
  expect(vscode.ProcessExecution.mock.calls).toEqual([["python", words, { cwd: homedir() }]]);
});

test("so is pip", async () => {
  const vscode = editor();
  await reportFailure(vscode as never, new NotInstalled("python"), folder);
  expect(vscode.ProcessExecution.mock.calls).toEqual([["python", expect.arrayContaining(["pip"]), { cwd: homedir() }]]);
});
