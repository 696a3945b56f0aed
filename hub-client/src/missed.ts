import type { HubClient } from "./client.js";
import { counted } from "./format.js";
import { isUnfinished, lastRuns, sourceCrc } from "./runs.js";
import type { Run } from "./runs.js";
import type { CellRun } from "./types.js";

/** A code cell of an open notebook. */
export interface PageCell {
  readonly id: string;
  source(): string;
  count(): number | null;
  hasOutputs(): boolean;
  /** Make it look as this run does. An unfinished one has no count yet. */
  show(run: Run): void;
  /** The run that it showed is no longer followed. */
  letGo(): void;
}

/** An open notebook, in whichever editor. */
export interface Page {
  /** When its file had last been written as it was opened. */
  readonly savedAtMs: number;
  cells(): PageCell[];
  warn(text: string): void;
}

/** An execution that this page has asked for. One that is `cut` has lost its kernel or its socket. */
interface Own {
  cell: string;
  state: "asked" | "started" | "ended" | "cut";
}

const POLL_MS = 500;
const RETRY_MS = 3000;
const NOTE_MS = 100;
const NAMED_CELLS = 3;

/**
 * Puts what a notebook has missed into its cells, and follows those that still run.
 *
 * A run is offered until an editor tells the hub that it is settled: saved, cleared, or overtaken by a newer run.
 */
export class MissedOutput {
  /** Whether a cell is unfinished that this page does not execute itself. */
  isFollowing = false;
  private session?: string;
  private version = 0;
  private kept = new Map<string, CellRun>();
  private runs: Run[] = [];
  /** By request id, oldest first. */
  private readonly own = new Map<string, Own>();
  /** By cell id. */
  private readonly shown = new Map<string, Run>();
  /** By request id. An editor may fill a cell a moment late, so only one that was seen filled can have been cleared. */
  private readonly filled = new Set<string>();
  private readonly settled = new Set<string>();
  private unsent = { shown: new Set<string>(), settled: new Set<string>() };
  private looking = Promise.resolve();
  private lookTimer?: ReturnType<typeof setTimeout>;
  private noteTimer?: ReturnType<typeof setTimeout>;
  private isDisposed = false;

  constructor(
    private readonly client: Pick<HubClient, "output" | "seen" | "act">,
    private readonly page: Page,
  ) {}

  /** Of any run that the hub keeps. */
  get highestCount(): number {
    return Math.max(0, ...this.runs.map((run) => run.count ?? 0));
  }

  /** Whether that request's output finds its cell through here. */
  covers(request: string): boolean {
    return [...this.shown.values()].some((run) => run.ids.includes(request));
  }

  use(session: string): Promise<void> {
    if (session === this.session) return this.looking;
    this.session = session;
    this.version = 0;
    return this.look();
  }

  /** A box that was out of reach may have brought the true end of a cell. What the page saw live is not fetched. */
  sessionChanged(session: string | null | undefined): void {
    const hasCut = [...this.own.values()].some(({ state }) => state === "cut");
    if (session === this.session && (!this.own.size || hasCut)) void this.look();
  }

  async interrupt(): Promise<void> {
    if (this.session) await this.client.act(this.session, "interrupt");
  }

  asked(cell: string, request: string): void {
    this.own.set(request, { cell, state: "asked" });
    this.shown.delete(cell);
  }

  /** Only now is an earlier run overtaken: a cell that waits may yet be called off. */
  started(request: string): void {
    const own = this.own.get(request);
    if (own?.state !== "asked") return;
    own.state = "started";
    for (const [earlier, { cell }] of this.own) {
      if (earlier === request) break;
      if (cell === own.cell) this.settle([earlier]);
    }
    const overtaken = this.runs.filter((run) => run.cellId === own.cell && run.request !== request);
    this.settle(overtaken.map((run) => run.request));
  }

  ended(request: string, wasAborted: boolean): void {
    if (!wasAborted) this.started(request);
    const own = this.own.get(request);
    if (!own) return;
    own.state = "ended";
    if (!wasAborted) return;
    this.settle([request]);
    if (this.runs.some((run) => run.cellId === own.cell && !this.isSettled(run))) void this.look();
  }

  /** The executions that this page waited for will not answer. */
  cut(): void {
    const waiting = [...this.own.values()].filter(({ state }) => state === "asked" || state === "started");
    for (const own of waiting) own.state = "cut";
    if (waiting.length) void this.look();
  }

  /** Call it as a save begins, and its result once that has succeeded. */
  saving(): () => void {
    const whole = this.finished().map(({ request }) => request);
    return () => this.settle(whole);
  }

  /** After any change to the notebook, which may have been the clearing of a cell. */
  changed(): void {
    if (this.session) this.noteSoon();
  }

  dispose(): void {
    this.isDisposed = true;
    clearTimeout(this.lookTimer);
  }

  private look(): Promise<void> {
    return (this.looking = this.looking.then(async () => {
      const { session } = this;
      clearTimeout(this.lookTimer);
      if (!session || this.isDisposed) return;
      let againMs = 0;
      try {
        const begun = Date.now();
        const news = await this.client.output(session, this.version);
        if (session !== this.session || this.isDisposed) return;
        const known = new Map([...this.kept, ...news.runs.map((run) => [run.id, run] as const)]);
        this.kept = new Map(news.ids.flatMap((id) => (known.has(id) ? [[id, known.get(id)!] as const] : [])));
        this.version = news.version;
        this.runs = lastRuns(this.kept.values());
        this.place(new Set(news.runs.map(({ id }) => id)));
        // A cell with very much output is fetched less often. A cell of several parts has pauses between them.
        const mayGoOn = this.isFollowing || (news.is_busy && !this.own.size);
        if (mayGoOn) againMs = Math.max(POLL_MS, 4 * (Date.now() - begun));
      } catch (error) {
        if ((error as { code?: string }).code !== "not_found") againMs = RETRY_MS;
      }
      if (againMs) this.lookTimer = setTimeout(() => void this.look(), againMs);
    }));
  }

  private place(changed: Set<string>): void {
    this.settleCleared();
    const cells = this.page.cells();
    const owns = new Map([...this.own].map(([request, own]) => [own.cell, { ...own, request }]));
    const isLive = (run: Run) => this.own.has(run.request) && this.own.get(run.request)?.state !== "cut";
    const missed = this.runs.filter((run) => !isLive(run));
    this.isFollowing = missed.some(isUnfinished);
    const open = missed.filter((run) => !this.isSettled(run));
    const targets = targetsOf(this.runs, cells);
    const placed = new Set<string>();
    const homeless: Run[] = [];
    for (const run of open) {
      const cell = targets.get(run);
      const own = cell && owns.get(cell.id);
      if (own && own.request !== run.request) {
        if (own.state !== "asked") this.settle([run.request]);
      } else if (cell && !own && !this.shown.has(cell.id) && this.isInFile(cell, run)) {
        this.settle([run.request]);
      } else if (!cell || sourceCrc(cell.source()) !== run.sourceCrc) {
        if (run.outputs.length && !isUnfinished(run)) homeless.push(run);
      } else {
        this.show(cell, run, changed);
        placed.add(cell.id);
      }
    }
    for (const cell of cells) {
      const run = this.shown.get(cell.id);
      if (!run || placed.has(cell.id)) continue;
      this.shown.delete(cell.id);
      if (isUnfinished(run)) cell.letGo();
    }
    if (!this.isFollowing) this.tell(open, homeless);
  }

  /** A count in a file that was written later is that of this run, or of a newer one. */
  private isInFile(cell: PageCell, run: Run): boolean {
    return cell.count() !== null && this.page.savedAtMs > run.queuedAtMs;
  }

  private show(cell: PageCell, run: Run, changed: Set<string>): void {
    const before = this.shown.get(cell.id);
    if (before?.ids.join() === run.ids.join() && !run.ids.some((id) => changed.has(id))) return;
    this.shown.set(cell.id, run);
    if (run.state !== "not_run") cell.show(run);
    else cell.letGo();
    const isNoted = before?.outputs.length && before.ids.join() === run.ids.join();
    if (run.outputs.length && !isNoted) this.unsent.shown.add(run.request);
    this.noteSoon();
  }

  private tell(open: Run[], homeless: Run[]): void {
    const neverRan = open.filter((run) => run.state === "not_run" && !this.isSettled(run));
    if (neverRan.length) this.page.warn(`${counted(neverRan.length, "queued cell")} never ran: ${named(neverRan)}`);
    if (homeless.length) {
      const what = `Output of ${counted(homeless.length, "cell")} is left out, as the code here is not what ran`;
      this.page.warn(`${what}. \`gpuext output --all\` shows it: ${named(homeless)}`);
    }
    this.settle([...neverRan, ...homeless].map((run) => run.request));
  }

  /** The runs that the page holds in full. */
  private finished(): { cell: string; request: string }[] {
    return [
      ...[...this.own].flatMap(([request, { cell, state }]) => (state === "ended" ? [{ cell, request }] : [])),
      ...[...this.shown].flatMap(([cell, run]) =>
        run.state === "ok" || run.state === "error" ? [{ cell, request: run.request }] : [],
      ),
    ];
  }

  private settleCleared(): void {
    const held = this.page.cells().filter((cell) => cell.count() !== null || cell.hasOutputs());
    const ids = new Set(held.map(({ id }) => id));
    for (const { cell, request } of this.finished()) {
      if (ids.has(cell)) this.filled.add(request);
      else if (this.filled.delete(request)) this.settle([request]);
    }
  }

  private isSettled(run: Run): boolean {
    return run.isSettled || this.settled.has(run.request);
  }

  private settle(ids: string[]): void {
    for (const id of ids.filter((one) => !this.settled.has(one))) {
      this.own.delete(id);
      if (!this.session) continue;
      this.settled.add(id);
      this.unsent.settled.add(id);
      this.noteSoon();
    }
  }

  private noteSoon(afterMs = NOTE_MS): void {
    this.noteTimer ??= setTimeout(() => {
      if (!this.isDisposed) this.settleCleared();
      this.noteTimer = undefined;
      const [shown, settled] = [[...this.unsent.shown], [...this.unsent.settled]];
      if (!this.session || !(shown.length || settled.length)) return;
      this.unsent = { shown: new Set(), settled: new Set() };
      this.client.seen(this.session, { shown, settled }).catch((error: { code?: string }) => {
        for (const id of shown) this.unsent.shown.add(id);
        for (const id of settled) this.unsent.settled.add(id);
        if (!this.isDisposed && error.code !== "not_found") this.noteSoon(RETRY_MS);
      });
    }, afterMs);
  }
}

/** By id. A notebook from before nbformat 4.5 gets new ids each time, so there the one cell with that source does. */
function targetsOf(runs: Run[], cells: PageCell[]): Map<Run, PageCell> {
  const byId = new Map(cells.map((cell) => [cell.id, cell]));
  const bySource = new Map<number, PageCell | undefined>();
  for (const cell of runs.some((run) => !byId.has(run.cellId)) ? cells : []) {
    const crc = sourceCrc(cell.source());
    bySource.set(crc, bySource.has(crc) ? undefined : cell);
  }
  const last = new Map(runs.map((run) => [byId.get(run.cellId) ?? bySource.get(run.sourceCrc), run]));
  return new Map([...last].flatMap(([cell, run]) => (cell ? [[run, cell] as const] : [])));
}

function named(runs: Run[]): string {
  const lines = runs.slice(0, NAMED_CELLS).map((run) => run.code.trim().split("\n")[0]!.slice(0, 40));
  return [...lines, ...(runs.length > NAMED_CELLS ? ["…"] : [])].join("; ");
}
