import { MissedOutput, restingText } from "@jupyter-gpuext/hub-client";
import type { NotebookController, NotebookDocument, OutputChannel } from "vscode";
import WebSocket from "ws";
import { CellQueue } from "./cell-queue.js";
import { CellSocket } from "./cell-socket.js";
import type { Listener } from "./cell-socket.js";
import { variables } from "./hub.js";
import type { Hub } from "./hub.js";
import { NotebookPage } from "./notebook-page.js";
import { CHANGE_LIMITS } from "./steps.js";
import type { Tie, Ties } from "./ties.js";
import { plain } from "./ui.js";
import type { Ui } from "./ui.js";

export interface LinkParts {
  ui: Ui;
  hub: Hub;
  ties: Ties;
  /** For what a thread prints after its cell has ended. */
  late: OutputChannel;
}

/** An open notebook's way to its session: the socket, the cells that it has sent, and the output that it has missed. */
export class NotebookLink {
  readonly socket: CellSocket;
  readonly queue: CellQueue;
  readonly missed: MissedOutput;
  private readonly owned: { dispose(): unknown }[];

  constructor(
    private readonly parts: LinkParts,
    controller: NotebookController,
    notebook: NotebookDocument,
    public tie: Tie,
  ) {
    const { ui, hub } = parts;
    const { workspace } = ui.vscode;
    const page = new NotebookPage(ui, controller, notebook);
    const progress = ui.statusLine();
    const missed = (this.missed = new MissedOutput(hub.client, page));
    this.socket = new CellSocket(() => this.open(), this.listener(progress));
    this.queue = new CellQueue(this.socket, missed);
    let noteSaved: (() => void) | undefined;
    this.owned = [
      workspace.onWillSaveNotebookDocument((event) => event.notebook === notebook && (noteSaved = missed.saving())),
      workspace.onDidSaveNotebookDocument((saved) => saved === notebook && noteSaved?.()),
      workspace.onDidChangeNotebookDocument((event) => event.notebook === notebook && missed.changed()),
      { dispose: hub.store.subscribe((event) => event?.type === "state" && missed.sessionChanged(event.session)) },
      ...[missed, page, this.queue, { dispose: () => this.socket.close() }, { dispose: () => progress("") }],
    ];
  }

  interrupt(): void {
    if (this.missed.isFollowing) this.missed.interrupt().catch((error: Error) => this.parts.ui.warn(error.message));
    if (this.queue.running) this.socket.interrupt(this.queue.running);
  }

  dispose(): void {
    for (const part of this.owned) part.dispose();
  }

  private async open() {
    const { hub } = this.parts;
    const { session, relay } = this.tie;
    const { context } = await hub.start();
    const { url, headers } = await hub.endpoint(`/sessions/${session}/cells`, "ws");
    const secrets = variables(hub.store.session(session)?.secrets ?? []);
    return {
      socket: new WebSocket(url, { headers, maxPayload: 0 }),
      hello: { relay, environ: context.environ, secrets },
    };
  }

  private listener(progress: (text: string) => void): Listener {
    const { ui, ties, late } = this.parts;
    const inCell: CellQueue["output"] = (...message) => this.queue.output(...message);
    return {
      output: (request, type, content) => {
        if (inCell(request, type, content) || this.missed.covers(request)) return;
        late.append(content.text ?? (content.ename ? `${content.ename}: ${content.evalue}\n` : ""));
      },
      input: async (prompt, password) =>
        ui.vscode.window.showInputBox({ prompt: plain(prompt), password, ignoreFocusOut: true }),
      notice: (text) => inCell(this.queue.running, "stream", { name: "stderr", text: `${text}\n` }) || ui.warn(text),
      progress,
      conclude: (text) => inCell(this.queue.running, "display_data", { data: { "text/plain": text }, metadata: {} }),
      refused: () => void this.offerLimits(),
      prompt: (prompt) => void ui.answer(prompt),
      dismissed: () => ties.forget(this.tie),
    };
  }

  /** A cell's output can hold no button. */
  private async offerLimits(): Promise<void> {
    const { ui, hub } = this.parts;
    await hub.store.refresh();
    const session = hub.store.session(this.tie.session);
    if (session?.limit_reached) ui.warn(`${session.name}: ${restingText(session)}`, [CHANGE_LIMITS], session.id);
  }
}
