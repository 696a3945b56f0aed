import type { Session } from "@jupyter-gpuext/hub-client";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, realpathSync, writeFileSync } from "node:fs";
import { basename, dirname, isAbsolute, join, relative, resolve, sep } from "node:path";
import type { Terminal, Uri } from "vscode";
import type { Attacher } from "./attach.js";
import type { Sessions } from "./sessions.js";
import type { Terminals } from "./terminals.js";
import { realPath } from "./ties.js";
import type { Ui } from "./ui.js";

const NAMED = "GPU: ";

/** As the box spells it, or undefined for a file outside the folder. */
export function pathOnBox(folder: string, file: string): string | undefined {
  const path = relative(folder, file);
  return path.split(sep)[0] === ".." || isAbsolute(path) ? undefined : `./${path.split(sep).join("/")}`;
}

/** Run File. Each script has one terminal, which comes back with the window, and a ticket that exists while it runs. */
export class Scripts {
  private readonly starting = new Set<string>();
  private readonly seen = new WeakSet<Terminal>();

  /** `tickets` is a folder of the extension's own. */
  constructor(
    private readonly ui: Ui,
    private readonly sessions: Pick<Sessions, "all">,
    private readonly attacher: Pick<Attacher, "folder">,
    private readonly terminals: Pick<Terminals, "running">,
    private readonly tickets: string,
  ) {}

  runFile = async (): Promise<void> => {
    const document = this.ui.vscode.window.activeTextEditor?.document;
    if (document?.uri.scheme !== "file" || document.languageId !== "python")
      throw new Error("Open a saved Python file first.");
    await document.save();
    const file = realpathSync(document.uri.fsPath);
    if (this.starting.has(file)) return;
    this.starting.add(file);
    await this.run(document.uri, file).finally(() => this.starting.delete(file));
  };

  /** A reload brings a terminal back, but may leave it hidden, and tells its name only some time later. */
  showRunning = (): void => {
    const { window, workspace } = this.ui.vscode;
    for (const terminal of window.terminals.filter((one) => one.name.startsWith(NAMED) && !this.seen.has(one))) {
      const path = terminal.name.slice(NAMED.length);
      const files = (workspace.workspaceFolders ?? []).map(({ uri }) => realPath(resolve(uri.fsPath, path)));
      this.seen.add(terminal);
      if (files.some((file) => existsSync(this.ticketOf(file)))) terminal.show(true);
    }
  };

  private ticketOf(file: string): string {
    return join(this.tickets, createHash("sha256").update(file).digest("hex").slice(0, 32));
  }

  private async run(uri: Uri, file: string): Promise<void> {
    const { window, workspace } = this.ui.vscode;
    const name = NAMED + workspace.asRelativePath(uri, false);
    const ticket = this.ticketOf(file);
    const holding = (await this.sessions.all()).filter((one) => one.state !== "ended" && pathOnBox(one.folder, file));
    const earlier = window.terminals.find((one) => one.name === name);
    if (earlier && existsSync(ticket)) {
      earlier.show();
      return this.ui.tell({ message: `${basename(file)} is still running. Ctrl+C in its terminal stops it.` });
    }
    // The box's list is some seconds old, so it counts only where no terminal knows better.
    const busy = !earlier && holding.find((one) => isRunning(one, file) || (one.box_id && existsSync(ticket)));
    if (busy) {
      const detail = `It was started on the box of ${busy.name}, from a terminal that this window does not have.`;
      await this.ui.agree(`${basename(file)} seems to be running already`, detail, "Run a Second Copy");
    }
    const folder = workspace.getWorkspaceFolder(uri)?.uri.fsPath ?? dirname(file);
    const session = holding.find((one) => one.box_id) ?? holding[0] ?? (await this.attacher.folder(folder));
    const path = pathOnBox(session.folder, file);
    if (!path)
      throw new Error(`${basename(file)} is a link to a file outside the folder, so the box does not have it.`);
    const options = await this.terminals.running(session, ["editor", "script", ticket, session.id, path]);
    mkdirSync(this.tickets, { recursive: true });
    writeFileSync(ticket, file);
    window.createTerminal({ ...options, name }).show();
    earlier?.dispose();
  }
}

function isRunning({ running = [] }: Session, file: string): boolean {
  return running.some(({ name }) => name === `python ${basename(file)}`);
}
