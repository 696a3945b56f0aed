import { Declined, HubError, messageOf } from "@jupyter-gpuext/hub-client";
import type { Disposable, NotebookCell, NotebookCellExecution, NotebookController, NotebookDocument } from "vscode";
import type { Attacher } from "./attach.js";
import { CellRun } from "./cell-queue.js";
import { mayHaveMagic, runMagicCell } from "./magic-cell.js";
import type { MagicHost } from "./magic-cell.js";
import { NotebookLink } from "./notebook-link.js";
import type { LinkParts } from "./notebook-link.js";
import { nameLanguage } from "./notebook-page.js";
import type { Choice } from "./offer-pick.js";
import { withCommands } from "./steps.js";
import { savedPath } from "./ties.js";
import type { Tie } from "./ties.js";

const ID = "gpuext";
/** VS Code also interrupts a notebook that is being closed, a moment before it says that it is. */
const CLOSING_MS = 300;

/** The kernel named "GPU session": one more client of the hub's session WebSocket. */
export class Controller {
  private readonly controller: NotebookController;
  private readonly selected = new WeakSet<NotebookDocument>();
  private readonly links = new Map<NotebookDocument, NotebookLink>();
  /** An attach or a hand-over of cells that is under way, which says whether later cells may run. */
  private readonly queues = new Map<NotebookDocument, Promise<boolean>>();
  /** Stops the `%gpu` line that is running. */
  private readonly magics = new Map<NotebookDocument, AbortController>();
  private readonly listening: Disposable[];

  constructor(
    private readonly parts: LinkParts,
    private readonly attacher: Attacher,
    private readonly extension: string,
  ) {
    const { notebooks, window, workspace } = parts.ui.vscode;
    // The next cell says what is wrong with the hub.
    const quietly = (work: Promise<unknown>) => void work.catch(() => undefined);
    this.controller = notebooks.createNotebookController(ID, "jupyter-notebook", "GPU session");
    Object.assign(this.controller, { supportedLanguages: ["python"], supportsExecutionOrder: true });
    this.controller.description = "Cells run on a rented GPU";
    this.controller.executeHandler = (cells, notebook) => this.enqueue(cells, notebook);
    this.controller.interruptHandler = (notebook) => void setTimeout(() => this.interrupt(notebook), CLOSING_MS);
    this.listening = [
      this.controller.onDidChangeSelectedNotebooks(({ notebook, selected }) => {
        this.selected[selected ? "add" : "delete"](notebook);
        if (selected) quietly(this.restore(notebook));
        else this.unlink(notebook);
      }),
      workspace.onDidCloseNotebookDocument((notebook) => this.unlink(notebook)),
      workspace.onDidRenameFiles(({ files }) => {
        const told = Promise.all(files.map(({ oldUri, newUri }) => parts.ties.renamed(oldUri, newUri)));
        quietly(told.then(() => this.followMove()));
      }),
      window.onDidChangeActiveNotebookEditor(() => quietly(this.followMove())),
    ];
    quietly(this.followMove());
  }

  /** Whether its cells are ours to run, and not the Jupyter extension's. */
  async runs(notebook: NotebookDocument): Promise<boolean> {
    return this.selected.has(notebook) || !!(await this.parts.ties.inUse(notebook.uri));
  }

  async attach(notebook: NotebookDocument, choice?: Choice): Promise<void> {
    const attaching = this.attachNow(notebook, choice);
    // A cell that is run meanwhile waits for it, and does not start a second attach.
    const both = Promise.all([this.queues.get(notebook), attaching]);
    this.queueUp(notebook, both.then(Boolean));
    await attaching;
    await this.select(notebook);
  }

  dispose(): void {
    for (const part of [...this.links.values(), ...this.listening, this.controller]) part.dispose();
  }

  private async select(notebook: NotebookDocument): Promise<void> {
    const { window, commands, NotebookControllerAffinity } = this.parts.ui.vscode;
    this.controller.updateNotebookAffinity(notebook, NotebookControllerAffinity.Preferred);
    // The command acts on the active notebook, which may be another by the time that a box has started.
    if (window.activeNotebookEditor?.notebook !== notebook) await window.showNotebookDocument(notebook);
    await commands.executeCommand("notebook.selectKernel", { id: ID, extension: this.extension });
  }

  /** VS Code keeps the choice of a kernel by path, so a renamed notebook's cells would go to another. */
  private async followMove(): Promise<void> {
    const { ui, ties } = this.parts;
    const active = () => ui.vscode.window.activeNotebookEditor?.notebook;
    const notebook = active();
    if (!notebook || this.selected.has(notebook) || !ties.mayHaveMoved(notebook.uri)) return;
    if ((await ties.inUse(notebook.uri)) && active() === notebook) await this.select(notebook);
  }

  /** Shows what the notebook has missed, also from a session that has ended since. */
  private async restore(notebook: NotebookDocument): Promise<void> {
    const tie = await this.parts.ties.find(notebook.uri);
    // An attach that has ended meanwhile has the newer tie.
    if (!tie || notebook.isClosed || this.links.has(notebook)) return;
    const { missed, socket } = await this.link(notebook, tie);
    if (missed.isFollowing && tie.isInUse) await socket.connect(); // for a cell's `input()`
  }

  private async link(notebook: NotebookDocument, tie: Tie): Promise<NotebookLink> {
    this.parts.ties.note(notebook.uri, tie);
    if (notebook.isClosed) throw new Declined();
    if (this.links.get(notebook)?.tie.session !== tie.session) {
      this.links.get(notebook)?.dispose();
      this.links.set(notebook, new NotebookLink(this.parts, this.controller, notebook, tie));
    }
    const link = this.links.get(notebook)!;
    if (link.tie.relay !== tie.relay) link.socket.hangUp("The notebook was attached anew.");
    link.tie = tie;
    await link.missed.use(tie.session);
    return link;
  }

  private unlink(notebook: NotebookDocument): void {
    this.magics.get(notebook)?.abort();
    this.links.get(notebook)?.dispose();
    this.links.delete(notebook);
  }

  private interrupt(notebook: NotebookDocument): void {
    this.magics.get(notebook)?.abort();
    this.links.get(notebook)?.interrupt();
  }

  private async attachNow(notebook: NotebookDocument, choice?: Choice): Promise<NotebookLink> {
    return this.link(notebook, await this.attacher.notebook(notebook, choice));
  }

  private async linkInUse(notebook: NotebookDocument): Promise<NotebookLink> {
    const known = this.links.get(notebook);
    if (known?.socket.isOpen || known?.queue.running) return known;
    const tie = await this.parts.ties.inUse(notebook.uri);
    return tie ? this.link(notebook, tie) : this.attachNow(notebook);
  }

  private enqueue(cells: NotebookCell[], notebook: NotebookDocument): void {
    const executions = cells.map((cell) => this.controller.createNotebookCellExecution(cell));
    const turn = (this.queues.get(notebook) ?? Promise.resolve(true)).then(async (mayRun) => {
      await nameLanguage(this.parts.ui.vscode, notebook);
      for (const execution of executions) {
        if (mayRun) mayRun = await this.handOver(execution, notebook);
        else execution.end(undefined);
      }
      return mayRun;
    });
    this.queueUp(notebook, turn);
  }

  private queueUp(notebook: NotebookDocument, turn: Promise<boolean>): void {
    const last = turn.catch(() => false);
    this.queues.set(notebook, last);
    void last.then(() => this.queues.get(notebook) === last && this.queues.delete(notebook));
  }

  /** Returns whether the next cell may follow. One with a `%gpu` line waits for the earlier ones, and for its own end. */
  private async handOver(execution: NotebookCellExecution, notebook: NotebookDocument): Promise<boolean> {
    const newRun = () => new CellRun(this.parts.ui.vscode, execution, this.links.get(notebook)?.queue.highestCount);
    let run: CellRun | undefined;
    try {
      if (!mayHaveMagic(execution.cell.document.getText())) {
        void (await this.linkInUse(notebook)).queue.add(newRun());
        return true;
      }
      if ((await this.links.get(notebook)?.queue.drained()) === false) throw new Declined();
      const isOk = await this.runMagic((run = newRun()));
      run.end(isOk);
      return isOk;
    } catch (error) {
      if (error instanceof Declined) execution.end(undefined);
      else this.fail(run ?? newRun(), error);
      return false;
    }
  }

  private async runMagic(run: CellRun): Promise<boolean> {
    const { ui, hub, ties } = this.parts;
    const { notebook } = run.cell;
    const outputs = run.start();
    const stopping = new AbortController();
    const host: MagicHost = {
      output: (type, content) => outputs.add(type, content),
      progress: ui.statusLine(),
      showView: () => void ui.vscode.commands.executeCommand("gpuext.sessions.focus"),
      ask: (prompt) => ui.reply(prompt),
      code: async (code) => (await (await this.linkInUse(notebook)).queue.add(run, code)).status === "ok",
      relay: () => ties.relayFor(notebook.uri),
      attached: async (tie) => void (await this.link(notebook, tie)),
    };
    this.magics.set(notebook, stopping);
    try {
      const cell = { code: run.source, notebook: savedPath(notebook.uri) };
      return await runMagicCell((await hub.start()).command, cell, host, stopping.signal);
    } finally {
      this.magics.delete(notebook);
    }
  }

  private fail(run: CellRun, error: unknown): void {
    run.start().add("error", { ename: "GpuextError", evalue: messageOf(error) });
    run.end(false);
    // A cell's output can hold no button.
    if (error instanceof HubError && withCommands(error.hint?.steps).length) {
      this.parts.ui.fail(error, this.links.get(run.cell.notebook)?.tie.session);
    }
  }
}
