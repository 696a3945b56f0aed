import { Declined, MissedOutput } from "@jupyter-gpuext/hub-client";
import type { Memento, NotebookCell, NotebookController, NotebookDocument, OutputChannel } from "vscode";
import WebSocket from "ws";
import type { Attacher } from "./attach.js";
import { CellQueue, fail, refusalOf } from "./cell-queue.js";
import { CellSocket } from "./cell-socket.js";
import { variables } from "./hub.js";
import type { Hub } from "./hub.js";
import { NotebookPage } from "./notebook-page.js";
import { plain } from "./ui.js";
import type { Ui } from "./ui.js";

const ID = "gpuext";
/** VS Code also interrupts a notebook that is being closed, a moment before it says that it is. */
const CLOSING_MS = 300;

/** It outlives the window, so that the next one goes on with the same session. */
interface Tie {
  session: string;
  relay: string;
}

interface Link {
  socket: CellSocket;
  queue: CellQueue;
  missed: MissedOutput;
  dispose(): void;
}

/** The kernel named "GPU session": one more client of the hub's session WebSocket. */
export class Controller {
  private readonly controller: NotebookController;
  private readonly links = new Map<string, Link>();
  /** By notebook: an attach or a hand-over of cells that is under way, which says whether later cells may run. */
  private readonly queues = new Map<string, Promise<boolean>>();

  constructor(
    private readonly ui: Ui,
    private readonly hub: Hub,
    private readonly attacher: Attacher,
    private readonly memory: Memento,
    private readonly log: OutputChannel,
  ) {
    this.controller = ui.vscode.notebooks.createNotebookController(ID, "jupyter-notebook", "GPU session");
    Object.assign(this.controller, { supportedLanguages: ["python"], supportsExecutionOrder: true });
    this.controller.description = "Cells run on a rented GPU";
    this.controller.executeHandler = (cells, notebook) => this.enqueue(cells, notebook);
    this.controller.interruptHandler = (notebook) => void setTimeout(() => this.interrupt(notebook), CLOSING_MS);
    this.controller.onDidChangeSelectedNotebooks(({ notebook, selected }) => {
      if (selected)
        this.restore(notebook).catch(() => undefined); // the next cell says what is wrong with the hub
      else this.unlink(notebook);
    });
  }

  async sessionOf(notebook: NotebookDocument): Promise<string | undefined> {
    return (await this.tieInUse(notebook))?.session;
  }

  async attach(notebook: NotebookDocument, extension: string, target?: string): Promise<void> {
    const tying = this.tie(notebook, target);
    // A cell that is run meanwhile waits for it, and does not start a second attach.
    const earlier = this.queues.get(keyOf(notebook));
    this.queueUp(
      keyOf(notebook),
      Promise.all([earlier, tying]).then(() => true),
    );
    await tying;
    this.controller.updateNotebookAffinity(notebook, this.ui.vscode.NotebookControllerAffinity.Preferred);
    // The command acts on the active notebook, which may be another by the time that a box has started.
    const { window, commands } = this.ui.vscode;
    if (window.activeNotebookEditor?.notebook !== notebook) await window.showNotebookDocument(notebook);
    await commands.executeCommand("notebook.selectKernel", { id: ID, extension });
  }

  forget(notebook: NotebookDocument): void {
    this.links.get(keyOf(notebook))?.socket.close();
    void this.memory.update(keyOf(notebook), undefined);
  }

  dispose(): void {
    this.links.forEach((link) => link.dispose());
    this.controller.dispose();
  }

  private unlink(notebook: NotebookDocument): void {
    this.links.get(keyOf(notebook))?.dispose();
    this.links.delete(keyOf(notebook));
  }

  private interrupt(notebook: NotebookDocument): void {
    const link = notebook.isClosed ? undefined : this.links.get(keyOf(notebook));
    if (link?.missed.isFollowing) link.missed.interrupt().catch((error: Error) => this.ui.warn(error.message));
    if (link?.queue.running) link.socket.interrupt(link.queue.running);
  }

  /** Also from a session that has ended since. A notebook that never had one starts no hub. */
  private async restore(notebook: NotebookDocument): Promise<void> {
    const tie = this.memory.get<Tie>(keyOf(notebook));
    if (!tie) return;
    await this.hub.start();
    if (notebook.isClosed) return;
    const { missed, socket } = this.link(notebook, tie);
    await missed.use(tie.session);
    if (missed.isFollowing && (await this.tieInUse(notebook))) await socket.connect(); // for a cell's `input()`
  }

  private async tie(notebook: NotebookDocument, target?: string): Promise<Tie> {
    const before = await this.tieInUse(notebook);
    const [{ id: session }, relay] = await this.attacher.notebook(notebook, before?.relay, target);
    await this.memory.update(keyOf(notebook), { session, relay });
    return { session, relay };
  }

  private async tieInUse(notebook: NotebookDocument): Promise<Tie | undefined> {
    const tie = this.memory.get<Tie>(keyOf(notebook));
    if (!tie) return undefined;
    await this.hub.start();
    const session = (await this.hub.client.sessions()).find(({ id }) => id === tie.session);
    // A session keeps its id when a kernel on the laptop takes it over.
    if (session && session.state !== "ended" && !session.kernel) return tie;
    this.forget(notebook);
    return undefined;
  }

  private enqueue(cells: NotebookCell[], notebook: NotebookDocument): void {
    const key = keyOf(notebook);
    const executions = cells.map((cell) => this.controller.createNotebookCellExecution(cell));
    const turn = (this.queues.get(key) ?? Promise.resolve(true)).then(async (mayRun) => {
      try {
        if (!mayRun) throw new Declined();
        const { queue } = await this.linkInUse(notebook, cells[0]?.document.getText() ?? "");
        for (const execution of executions) queue.add(execution);
        return true;
      } catch (error) {
        if (executions[0] && !(error instanceof Declined)) fail(this.ui.vscode, executions.shift()!, error);
        for (const execution of executions) execution.end(undefined);
        return false;
      }
    });
    this.queueUp(key, turn);
  }

  private queueUp(key: string, turn: Promise<boolean>): void {
    const last = turn.catch(() => false);
    this.queues.set(key, last);
    void last.then(() => this.queues.get(key) === last && this.queues.delete(key));
  }

  private async linkInUse(notebook: NotebookDocument, code: string): Promise<Link> {
    const known = this.links.get(keyOf(notebook));
    if (known?.socket.isOpen || known?.queue.running) return known;
    const refusal = refusalOf(code); // nothing is rented for it
    if (refusal) throw refusal;
    const tie = (await this.tieInUse(notebook)) ?? (await this.tie(notebook));
    const link = this.link(notebook, tie);
    await link.missed.use(tie.session);
    return link;
  }

  private link(notebook: NotebookDocument, { session, relay }: Tie): Link {
    const known = this.links.get(keyOf(notebook));
    if (known && !known.socket.isClosed) return known;
    this.unlink(notebook);
    const { window, workspace } = this.ui.vscode;
    const open = async () => {
      const { context } = await this.hub.start();
      const { url, headers } = await this.hub.endpoint(`/sessions/${session}/cells`, "ws");
      const secrets = variables(this.hub.store.session(session)?.secrets ?? []);
      return {
        socket: new WebSocket(url, { headers, maxPayload: 0 }),
        hello: { relay, environ: context.environ, secrets },
      };
    };
    const page = new NotebookPage(this.ui, this.controller, notebook);
    const missed = new MissedOutput(this.hub.client, page);
    const socket: CellSocket = new CellSocket(open, {
      output: (request, type, content) => {
        if (queue.output(request, type, content) || missed.covers(request)) return;
        this.log.append(content.text ?? (content.ename ? `${content.ename}: ${content.evalue}\n` : ""));
      },
      input: async (prompt, password) => window.showInputBox({ prompt: plain(prompt), password, ignoreFocusOut: true }),
      notice: (text) =>
        queue.output(queue.running, "stream", { name: "stderr", text: `${text}\n` }) || this.ui.warn(text),
      progress: (text) => window.setStatusBarMessage(text, 2000),
      prompt: (prompt) => void this.ui.answer(prompt),
      dismissed: () => this.links.get(keyOf(notebook)) === link && this.forget(notebook),
    });
    const queue = new CellQueue(this.ui.vscode, socket, missed);
    let noteSaved: (() => void) | undefined;
    const parts = [
      workspace.onWillSaveNotebookDocument((event) => event.notebook === notebook && (noteSaved = missed.saving())),
      workspace.onDidSaveNotebookDocument((saved) => saved === notebook && noteSaved?.()),
      workspace.onDidChangeNotebookDocument((event) => event.notebook === notebook && missed.changed()),
      workspace.onDidCloseNotebookDocument((closed) => closed === notebook && this.unlink(notebook)),
      { dispose: this.hub.store.subscribe((event) => event?.type === "state" && missed.sessionChanged(event.session)) },
      ...[missed, page, queue, { dispose: () => socket.close() }],
    ];
    const link: Link = { socket, queue, missed, dispose: () => parts.forEach((part) => void part.dispose()) };
    this.links.set(keyOf(notebook), link);
    return link;
  }
}

function keyOf(notebook: NotebookDocument): string {
  return `notebook ${notebook.uri.toString()}`;
}
