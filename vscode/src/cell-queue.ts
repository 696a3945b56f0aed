import { sourceCrc } from "@jupyter-gpuext/hub-client";
import type { MissedOutput } from "@jupyter-gpuext/hub-client";
import { randomBytes, randomUUID } from "node:crypto";
import type { NotebookCell, NotebookCellExecution, NotebookDocument } from "vscode";
import type { CellSocket, Reply } from "./cell-socket.js";
import { cellId } from "./notebook-page.js";
import { CellOutputs } from "./outputs.js";
import type { Content } from "./outputs.js";
import type { Api } from "./ui.js";

/** A notebook shows a new count only a moment after it was set. */
const lastCounts = new WeakMap<NotebookDocument, number>();

/** One execution of a cell, which may go to the box in several parts. */
export class CellRun {
  readonly id = randomUUID();
  readonly cell: NotebookCell;
  readonly source: string;
  readonly count: number;
  private started?: CellOutputs;

  /** Its count is above `floor`, and above all that the notebook has. */
  constructor(
    private readonly vscode: Api,
    private readonly execution: NotebookCellExecution,
    floor = 0,
  ) {
    const { notebook, document } = (this.cell = execution.cell);
    const counts = notebook.getCells().map((one) => one.executionSummary?.executionOrder ?? 0);
    this.source = document.getText();
    this.count = 1 + Math.max(floor, lastCounts.get(notebook) ?? 0, ...counts);
  }

  start(): CellOutputs {
    if (this.started) return this.started;
    this.execution.start(Date.now());
    void this.execution.clearOutput();
    return (this.started = new CellOutputs(this.vscode, this.execution));
  }

  end(isOk: boolean): void {
    this.start();
    // Only now, as a count in the file says that the cell's output there is whole.
    this.execution.executionOrder = this.count;
    lastCounts.set(this.cell.notebook, this.count);
    this.execution.end(isOk, Date.now());
  }

  /** It did not run, or goes on unseen. */
  letGo(): void {
    this.execution.end(undefined);
  }
}

interface Turn {
  request: string;
  run: CellRun;
  isWhole: boolean;
  ended: Promise<Reply>;
}

/** The cells that this window has asked for. Each goes to the box at once, and waits there for the one before it. */
export class CellQueue {
  private turns: Turn[] = [];

  constructor(
    private readonly socket: CellSocket,
    private readonly missed: MissedOutput,
  ) {}

  /** The request whose turn it is. */
  get running(): string | undefined {
    return this.turns[0]?.request;
  }

  get highestCount(): number {
    return this.turns.at(-1)?.run.count ?? this.missed.highestCount;
  }

  /** With `part`, only that code is run, and it is for the caller to end the run. */
  add(run: CellRun, part?: string): Promise<Reply> {
    const before = this.turns.at(-1);
    const request = part === undefined ? run.id : `${run.id}-${randomBytes(4).toString("hex")}`;
    const notes = { cellId: cellId(run.cell), gpuext_count: run.count, gpuext_source: sourceCrc(run.source) };
    this.missed.asked(notes.cellId, run.id);
    const ended = this.socket.run(request, part ?? run.source, notes, before?.request);
    const turn = { request, run, isWhole: part === undefined, ended };
    this.turns.push(turn);
    void ended.then((reply) => this.end(turn, reply));
    if (!before) this.start(turn);
    return ended;
  }

  /** Waits for all of them. False if one did not succeed. */
  async drained(): Promise<boolean> {
    return !this.turns.length || (await this.turns.at(-1)!.ended).status === "ok";
  }

  /** False if the request is none of these. */
  output(request: string | undefined, type: string, content: Content): boolean {
    const turn = this.turns.find((one) => one.request === request);
    if (turn) this.start(turn).add(type, content);
    return !!turn;
  }

  /** The cells go on without this window. */
  dispose(): void {
    for (const { run, isWhole } of this.turns.splice(0)) if (isWhole) run.letGo();
  }

  private start({ run }: Turn): CellOutputs {
    this.missed.started(run.id);
    return run.start();
  }

  private end(turn: Turn, { status, isCut }: Reply): void {
    if (!this.turns.includes(turn)) return;
    const wasFirst = turn === this.turns[0];
    this.turns = this.turns.filter((one) => one !== turn);
    if (turn.isWhole && (isCut || status === "aborted")) turn.run.letGo();
    else if (turn.isWhole) turn.run.end(status === "ok");
    if (isCut) this.missed.cut();
    else this.missed.ended(turn.run.id, status === "aborted");
    if (wasFirst && status === "ok" && this.turns[0]) this.start(this.turns[0]);
  }
}
