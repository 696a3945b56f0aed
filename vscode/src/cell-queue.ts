import { messageOf } from "@jupyter-gpuext/hub-client";
import type { MissedOutput } from "@jupyter-gpuext/hub-client";
import { randomUUID } from "node:crypto";
import type { NotebookCellExecution } from "vscode";
import type { CellSocket, Reply } from "./cell-socket.js";
import { cellId } from "./notebook-page.js";
import { CellOutputs } from "./outputs.js";
import type { Content } from "./outputs.js";
import type { Api } from "./ui.js";

const ON_THE_LAPTOP = /^\s*(%gpu\b|%%local\b)/m;
const NO_LAPTOP_KERNEL =
  "The GPU session kernel has no kernel on the laptop for %gpu or %%local. Use the GPU commands.";

interface Turn {
  id: string;
  execution: NotebookCellExecution;
  count: number;
  /** False for a cell that no box can run, and for those behind it. */
  isSent: boolean;
  outputs?: CellOutputs;
}

/** Null for a cell that is fit for a box. */
export function refusalOf(code: string): Error | null {
  return ON_THE_LAPTOP.test(code) ? new Error(NO_LAPTOP_KERNEL) : null;
}

export function fail(vscode: Api, execution: NotebookCellExecution, error: unknown): void {
  execution.start(Date.now());
  const evalue = messageOf(error);
  void new CellOutputs(vscode, execution).replace([{ output_type: "error", ename: "GpuextError", evalue }]);
  execution.end(false, Date.now());
}

/** The cells that this window has asked for. Each goes to the box at once, and waits there for the one before it. */
export class CellQueue {
  private turns: Turn[] = [];
  private lastCount = 0;

  constructor(
    private readonly vscode: Api,
    private readonly socket: CellSocket,
    private readonly missed: MissedOutput,
  ) {}

  /** The request whose turn it is. */
  get running(): string | undefined {
    return this.turns[0]?.id;
  }

  add(execution: NotebookCellExecution): void {
    const { cell } = execution;
    const code = cell.document.getText();
    const before = this.turns.at(-1);
    const counts = cell.notebook.getCells().map((one) => one.executionSummary?.executionOrder ?? 0);
    const count = 1 + (before?.count ?? Math.max(this.lastCount, this.missed.highestCount, ...counts));
    const turn = { id: randomUUID(), execution, count, isSent: before?.isSent !== false && !refusalOf(code) };
    this.turns.push(turn);
    if (turn.isSent) {
      this.missed.asked(cellId(cell), turn.id);
      const place = { cellId: cellId(cell), after: before?.id };
      void this.socket.run(turn.id, code, count, place).then((reply) => this.end(turn, reply));
    }
    if (!before) this.next(true);
  }

  /** False if the request is none of these. */
  output(request: string | undefined, type: string, content: Content): boolean {
    const turn = this.turns.find(({ id }) => id === request);
    if (turn) this.start(turn).add(type, content);
    return !!turn;
  }

  /** The cells go on without this window. */
  dispose(): void {
    for (const { execution } of this.turns.splice(0)) execution.end(undefined);
  }

  private start(turn: Turn): CellOutputs {
    if (turn.outputs) return turn.outputs;
    this.missed.started(turn.id);
    turn.execution.start(Date.now());
    void turn.execution.clearOutput();
    return (turn.outputs = new CellOutputs(this.vscode, turn.execution));
  }

  private end(turn: Turn, { status, isCut }: Reply): void {
    if (!this.turns.includes(turn)) return;
    const wasFirst = turn === this.turns[0];
    this.turns = this.turns.filter((one) => one !== turn);
    if (isCut || status === "aborted") {
      turn.execution.end(undefined);
    } else {
      this.start(turn);
      // Only now, as a count in the file says that the cell's output there is whole.
      turn.execution.executionOrder = this.lastCount = turn.count;
      turn.execution.end(status === "ok", Date.now());
    }
    if (isCut) this.missed.cut();
    else this.missed.ended(turn.id, status === "aborted");
    if (wasFirst) this.next(status === "ok");
  }

  private next(mayRun: boolean): void {
    const [turn] = this.turns;
    if (turn?.isSent && mayRun) this.start(turn);
    if (!turn || turn.isSent) return;
    this.turns.shift();
    if (mayRun) fail(this.vscode, turn.execution, NO_LAPTOP_KERNEL);
    else turn.execution.end(undefined);
    this.next(false);
  }
}
