import type { Session } from "@jupyter-gpuext/hub-client";
import { readFileSync, realpathSync } from "node:fs";
import { homedir } from "node:os";
import { basename, dirname, isAbsolute, join, relative, sep } from "node:path";
import type { TerminalOptions } from "vscode";
import type { Attacher } from "./attach.js";
import type { Hub } from "./hub.js";
import { AWAY_FROM_FOLDER } from "./program.js";
import type { Sessions } from "./sessions.js";
import type { Ui } from "./ui.js";

/** As the box spells it, or undefined for a file outside the folder. */
export function pathOnBox(folder: string, file: string): string | undefined {
  const path = relative(folder, file);
  return path.split(sep)[0] === ".." || isAbsolute(path) ? undefined : `./${path.split(sep).join("/")}`;
}

/** Shells and scripts on a box, all through `gpuext shell`, which syncs before and after. */
export class Terminals {
  constructor(
    private readonly ui: Ui,
    private readonly hub: Hub,
    private readonly sessions: Sessions,
    private readonly attacher: Attacher,
  ) {}

  async options(session: Session): Promise<TerminalOptions> {
    const [shellPath, ...shellArgs] = await this.shell(session);
    const iconPath = new this.ui.vscode.ThemeIcon("circuit-board");
    // Transient, as one that came back with the window would wake the session.
    return { name: `GPU: ${session.name}`, shellPath, shellArgs, ...AWAY_FROM_FOLDER, iconPath, isTransient: true };
  }

  open = async (session: Session): Promise<void> => {
    this.ui.vscode.window.createTerminal(await this.options(session)).show();
  };

  runFile = async (): Promise<void> => {
    const { window, workspace, tasks, Task, TaskScope, ProcessExecution } = this.ui.vscode;
    const document = window.activeTextEditor?.document;
    if (document?.uri.scheme !== "file" || document.languageId !== "python")
      throw new Error("Open a saved Python file first.");
    await document.save();
    const file = realpathSync(document.uri.fsPath);
    const holding = (await this.sessions.all()).filter((one) => one.state !== "ended" && pathOnBox(one.folder, file));
    const folder = workspace.getWorkspaceFolder(document.uri)?.uri.fsPath ?? dirname(file);
    const session = holding.find((one) => one.box_id) ?? holding[0] ?? (await this.attacher.folder(folder));
    const path = pathOnBox(session.folder, file);
    if (!path)
      throw new Error(`${basename(file)} is a link to a file outside the folder, so the box does not have it.`);
    const [program = "", ...words] = await this.shell(session);
    // A task expands `${…}` in its words, and a file's name must stay as it is.
    if (path.includes("${")) throw new Error("A file whose path holds ${ cannot be run from here. Rename it.");
    const running = new ProcessExecution(program, [...words, "--", "python", path], AWAY_FROM_FOLDER);
    await tasks.executeTask(new Task({ type: "gpuext" }, TaskScope.Workspace, basename(file), "GPU", running, []));
  };

  remoteSsh = async (meant: Session): Promise<void> => {
    const { commands, env, Uri } = this.ui.vscode;
    if (!(await commands.getCommands(true)).some((command) => /^(opensshremotes|openremotessh)\./.test(command))) {
      throw new Error("This needs the Remote-SSH extension. Install it, or use GPU: Open Terminal.");
    }
    const line = `Include "${meant.ssh_config}"`;
    if (!isIncluded(meant.ssh_config ?? "")) {
      await this.ui.agree(
        "Remote-SSH does not know this session yet",
        `Put this line first in ~/.ssh/config:\n${line}`,
        "Copy the Line",
      );
      return env.clipboard.writeText(line);
    }
    await this.shell(meant);
    const { ssh_host, remote_folder } = await this.sessions.one(({ id }) => id === meant.id);
    const folder = Uri.from({
      scheme: "vscode-remote",
      authority: `ssh-remote+${ssh_host}`,
      path: remote_folder ?? "/",
    });
    await commands.executeCommand("vscode.openFolder", folder, { forceNewWindow: true });
  };

  /** It wakes the session here, where the price can be shown first. */
  private async shell(session: Session): Promise<string[]> {
    if (!session.box_id) await this.sessions.wake(session);
    return [...(await this.hub.start()).command, "shell", session.id];
  }
}

function isIncluded(config: string): boolean {
  try {
    return readFileSync(join(homedir(), ".ssh", "config"), "utf8")
      .replaceAll("~", homedir())
      .includes(config);
  } catch {
    return false;
  }
}
