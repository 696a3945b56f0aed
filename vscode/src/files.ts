import { bytes, clockTime, originalOf } from "@jupyter-gpuext/hub-client";
import type { Session } from "@jupyter-gpuext/hub-client";
import { basename, join } from "node:path";
import type { Sessions } from "./sessions.js";
import { chosen } from "./ui.js";
import type { Ui } from "./ui.js";

/** The commands for a session's trash, its box's own files and its conflicts. */
export class Files {
  constructor(
    private readonly ui: Ui,
    private readonly sessions: Pick<Sessions, "act" | "look">,
  ) {}

  trash = async (session: Session): Promise<void> => {
    const listed = await this.sessions.look(session, "trash", "looking in the trash");
    if (!listed.trash.length) return this.ui.tell(listed);
    const items = listed.trash.map(({ path, version, replaced, bytes: size }) => ({
      request: { paths: [path], version, restore: true },
      label: path,
      description: `${clockTime(replaced, Date.now())} · ${bytes(size)}`,
    }));
    const options = { title: "Restore from the trash", placeHolder: "What a box has deleted or overwritten" };
    const { request } = chosen(await this.ui.vscode.window.showQuickPick(items, options));
    await this.sessions.act(session, "trash", "restoring", request);
  };

  own = async (session: Session): Promise<void> => {
    const { window, Uri } = this.ui.vscode;
    const listed = await this.sessions.look(session, "files", "listing the box's own files");
    if (!listed.files.length) return this.ui.tell(listed);
    const items = listed.files.map(({ path, kind, bytes: size, not_kept }) => ({
      label: path,
      description: not_kept ? `not kept: ${not_kept}` : kind === "file" ? bytes(size) : kind,
    }));
    const placeHolder = "What cells have written outside the project, or to ignored paths";
    const { label } = chosen(await window.showQuickPick(items, { title: "Fetch a file of the box", placeHolder }));
    const folders = await window.showOpenDialog({
      title: `Folder for ${basename(label)}`,
      openLabel: "Fetch",
      defaultUri: Uri.file(session.folder),
      canSelectFiles: false,
      canSelectFolders: true,
    });
    await this.sessions.act(session, "files", "fetching", { get: [label], to: chosen(folders?.[0]).fsPath });
  };

  openConflict = async (session: Session, given?: string): Promise<void> => {
    const { commands, Uri } = this.ui.vscode;
    const copy = await this.conflict(session, given);
    const both = [originalOf(copy), copy].map((path) => Uri.file(join(session.folder, path)));
    await commands.executeCommand("vscode.diff", ...both, `${basename(originalOf(copy))}: original ↔ copy`);
  };

  keep = (keep: "original" | "copy") => async (session: Session, given?: string) =>
    this.sessions.act(session, "conflict", "settling a conflict", { copy: await this.conflict(session, given), keep });

  private async conflict({ name, conflicts = [] }: Session, given?: string): Promise<string> {
    if (given) return given;
    if (!conflicts.length) throw new Error(`${name} has no conflict.`);
    return chosen(await this.ui.vscode.window.showQuickPick(conflicts, { title: "Which conflict?" }));
  }
}
