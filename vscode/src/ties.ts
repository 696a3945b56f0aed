import type { Session } from "@jupyter-gpuext/hub-client";
import { randomBytes } from "node:crypto";
import { existsSync, realpathSync, statSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import type { Memento, Uri } from "vscode";
import type { Hub } from "./hub.js";

/** A session that our kernel has attached, and the id under which its socket is opened. */
export interface Tie {
  session: string;
  relay: string;
}

/** With where its notebook was last seen. The inode finds one that was renamed, and the path one that was replaced. */
interface Noted extends Tie {
  path: string;
  inode?: string;
}

const KEY = "ties";

/** As the hub spells it. The file may be gone. */
export function realPath(path: string): string {
  if (existsSync(path)) return realpathSync(path);
  return dirname(path) === path ? path : join(realPath(dirname(path)), basename(path));
}

export function savedPath(notebook: Uri): string {
  if (notebook.scheme !== "file" || !existsSync(notebook.fsPath)) {
    throw new Error("Save the notebook first, so that it has a folder to sync.");
  }
  return realpathSync(notebook.fsPath);
}

function inodeOf(path: string): string | undefined {
  return statSync(path, { bigint: true, throwIfNoEntry: false })?.ino.toString();
}

/** Which session a notebook has. The hub decides, as it follows the file. What is kept here outlives the window. */
export class Ties {
  constructor(
    private readonly hub: Pick<Hub, "start" | "client" | "store" | "sessionOfKey">,
    private readonly memory: Memento,
  ) {}

  /** Also one that has ended, or that is another kernel's. */
  async sessionOf(notebook: Uri): Promise<Session | undefined> {
    if (notebook.scheme !== "file") return undefined;
    await this.hub.start();
    const path = realPath(notebook.fsPath);
    if (existsSync(path)) return this.hub.sessionOfKey(path);
    // Its tab has outlived a rename that the editor did not make.
    const noted = this.all()
      .filter((one) => one.path === path)
      .at(-1);
    return (await this.hub.client.sessions()).find(({ id }) => id === noted?.session);
  }

  /** Even if its session has ended since. A notebook that never had one starts no hub. */
  async find(notebook: Uri): Promise<(Tie & { isInUse: boolean }) | undefined> {
    if (!this.hints(notebook).length) return undefined;
    const session = await this.sessionOf(notebook);
    const tie = this.all().find((one) => one.session === session?.id);
    // A session keeps its id when a kernel on the laptop takes it over.
    return tie && session && { ...tie, isInUse: session.state !== "ended" && !session.kernel };
  }

  async inUse(notebook: Uri): Promise<Tie | undefined> {
    const tie = await this.find(notebook);
    if (tie && !tie.isInUse) this.forget(tie);
    return tie?.isInUse ? tie : undefined;
  }

  /** For an attach. The one in use keeps the session's variables, where a new one starts without them. */
  async relayFor(notebook: Uri): Promise<string> {
    return (await this.inUse(notebook))?.relay ?? randomBytes(8).toString("hex");
  }

  mayHaveMoved(notebook: Uri): boolean {
    return this.hints(notebook).some(({ path }) => path !== realPath(notebook.fsPath));
  }

  note(notebook: Uri, { session, relay }: Tie): void {
    const path = realPath(notebook.fsPath);
    const noted = { session, relay, path, inode: inodeOf(path) };
    if (noted.inode) void this.memory.update(KEY, [...this.all().filter((one) => one.session !== session), noted]);
  }

  forget({ relay }: Tie): void {
    const others = this.all().filter((one) => one.relay !== relay);
    void this.memory.update(KEY, others);
  }

  /** The hub finds most moves by itself, but not one to another disk, which makes a new file. */
  async renamed(from: Uri, to: Uri): Promise<void> {
    if (from.scheme !== "file" || to.scheme !== "file") return;
    const [old, key] = [realPath(from.fsPath), realPath(to.fsPath)];
    const session = this.hub.store.state.sessions?.find(({ notebook }) => notebook === old);
    const moved = this.all().map((one) => (one.path === old ? { ...one, inode: inodeOf(key) } : one));
    await this.memory.update(KEY, moved);
    if (session) await this.hub.client.notebookMoved(session.id, { key });
    if (this.hub.store.state.sessions?.length) await this.hub.store.refresh();
  }

  private hints(notebook: Uri): Noted[] {
    if (notebook.scheme !== "file") return [];
    const [path, inode] = [realPath(notebook.fsPath), inodeOf(notebook.fsPath)];
    return this.all().filter((one) => one.path === path || (inode && one.inode === inode));
  }

  private all(): Noted[] {
    return this.memory.get<Noted[]>(KEY, []);
  }
}
