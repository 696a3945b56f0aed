import { messageOf } from "@jupyter-gpuext/hub-client";
import type { Prompt } from "@jupyter-gpuext/hub-client";
import { randomUUID } from "node:crypto";
import type { EventEmitter } from "node:events";
import { decode, encode, part } from "./frames.js";
import type { Content } from "./outputs.js";

const PROTOCOL = 1;
const CONTENT = 3;
const RETRY_MS = 250;
const MOST_FAILURES = 20;

export type Socket = EventEmitter & { send(data: Buffer): void; close(): void };

export interface Reply {
  status: string;
  ename?: string;
  evalue?: string;
  /** The hub is out of reach, and the cell may well be running. */
  isCut?: boolean;
}

export interface Listener {
  /** `request` may be one that an earlier window sent. */
  output(request: string, type: string, content: Content): void;
  input(prompt: string, password: boolean): Promise<string | undefined>;
  notice(text: string): void;
  /** Replaces the last such line. Empty text ends it. */
  progress(text: string): void;
  /** A last line of progress, which stays. */
  conclude(text: string): void;
  /** The hub has failed a cell, which did not get to raise anything itself. */
  refused(): void;
  prompt(prompt: Prompt): void;
  dismissed(): void;
}

type Head =
  | { kind: "piece"; journal: string; seq: number; offset: number; size: number }
  | { kind: "output"; id: string; type: string; sizes: number[] }
  | { kind: "input"; id: string; question: string; content: { prompt?: string; password?: boolean } }
  | { kind: "done"; id: string; reply?: Reply; failed?: boolean }
  | { kind: "notice" | "dismissed"; text: string }
  | { kind: "progress"; text: string; final?: boolean }
  | { kind: "prompt"; prompt: Prompt }
  | { kind: "welcome" | "away" | "answered" };

interface Unfinished {
  /** By kind, what is sent again on a new connection. */
  heads: Map<string, Record<string, unknown>>;
  end(reply: Reply): void;
}

/** A session's WebSocket. It reconnects, sends what is unfinished again, and hands each record over once. */
export class CellSocket {
  private isClosed = false;
  private socket?: Socket;
  private isConnecting = false;
  private failures = 0;
  private pieces: Buffer[] = [];
  private question?: string;
  private readonly cursors: Record<string, number> = {};
  private readonly unfinished = new Map<string, Unfinished>();

  constructor(
    private readonly open: () => Promise<{ socket: Socket; hello: object }>,
    private readonly listener: Listener,
  ) {}

  get isOpen(): boolean {
    return !!this.socket && !this.isClosed;
  }

  /** With `after`, it waits on the box for that request, and runs only if that succeeds. */
  run(id: string, code: string, metadata: object = {}, after?: string): Promise<Reply> {
    const header = { msg_id: id, msg_type: "execute_request", session: "vscode", username: "", version: "5.3" };
    const content = { code, silent: false, store_history: true, allow_stdin: true, user_expressions: {} };
    return new Promise((end) => {
      this.unfinished.set(id, { heads: new Map(), end });
      this.send(id, { kind: "request", header, metadata, content, after });
      void this.connect();
    });
  }

  interrupt(id: string): void {
    this.send(id, { kind: "interrupt", id, token: randomUUID() });
  }

  /** The next cell connects again. */
  hangUp(why: string): void {
    const { socket } = this;
    this.socket = undefined;
    socket?.removeAllListeners("close").removeAllListeners("message").close();
    this.failAll(why);
  }

  close(): void {
    this.isClosed = true;
    this.hangUp("The notebook was closed.");
  }

  async connect(): Promise<void> {
    if (this.socket || this.isConnecting || this.isClosed) return;
    this.isConnecting = true;
    try {
      const { socket, hello } = await this.open();
      socket.on("error", () => undefined); // `close` follows
      socket.on("close", () => this.lost("The hub does not answer."));
      socket.on("message", (data: Buffer) => this.receive(data));
      socket.on("open", () => {
        this.socket = socket;
        this.isConnecting = false;
        socket.send(encode({ kind: "hello", protocol: PROTOCOL, cursors: this.cursors, ...hello }));
        for (const { heads } of this.unfinished.values()) heads.forEach((head) => socket.send(encode(head)));
        if (this.isClosed) socket.close();
      });
    } catch (error) {
      this.failures = MOST_FAILURES;
      this.lost(messageOf(error));
    }
  }

  private lost(why: string): void {
    this.socket = undefined;
    this.isConnecting = false;
    if (++this.failures > MOST_FAILURES) {
      this.failures = 0;
      this.failAll(why, true);
    }
    if (this.unfinished.size) setTimeout(() => void this.connect(), RETRY_MS);
  }

  /** Only the first shows why. */
  private failAll(why: string, isCut = false): void {
    for (const [index, id] of [...this.unfinished.keys()].entries()) {
      const reply = { status: index ? "aborted" : "error", ename: "GpuextError", evalue: why, isCut };
      this.handle({ kind: "done", id, failed: !index, reply });
    }
  }

  private send(request: string, head: { kind: string } & Record<string, unknown>): void {
    this.unfinished.get(request)?.heads.set(head.kind, head);
    this.socket?.send(encode(head));
  }

  private receive(data: Buffer): void {
    const { head, body } = decode<Head>(data);
    if (head.kind !== "piece") return this.handle(head);
    this.pieces = head.offset ? [...this.pieces, body] : [body];
    if (head.offset + body.length < head.size) return;
    if (head.seq > (this.cursors[head.journal] ?? 0)) {
      this.cursors[head.journal] = head.seq;
      try {
        const record = decode<Head>(Buffer.concat(this.pieces));
        // A box speaks only of its cells. It must not pass for the hub.
        if (["output", "input", "done", "notice"].includes(record.head.kind)) this.handle(record.head, record.body);
      } catch {
        // Meeting an unreadable record again and again would stop all output.
      }
    }
    this.pieces = [];
    this.socket?.send(encode({ kind: "ack", journal: head.journal, seq: head.seq }));
  }

  private handle(head: Head, body: Buffer = Buffer.alloc(0)): void {
    const { listener } = this;
    if (head.kind === "output") {
      listener.output(head.id, head.type, JSON.parse(part(body, head.sizes, CONTENT).toString()) as Content);
    } else if (head.kind === "done" && this.unfinished.has(head.id)) {
      if (head.failed && head.reply) listener.output(head.id, "error", head.reply);
      if (head.failed && !head.reply?.isCut) listener.refused();
      listener.progress("");
      this.unfinished.get(head.id)?.end(head.reply ?? { status: "error" });
      this.unfinished.delete(head.id);
      // A new hub knows nothing of a cell that has ended.
      const next = [...this.unfinished.values()][0]?.heads.get("request");
      if (next?.after === head.id && head.reply?.status === "ok") delete next.after;
    } else if (head.kind === "input" && head.question !== this.question) {
      const { id, question, content } = head;
      this.question = question;
      void listener
        .input(content.prompt ?? "", !!content.password)
        .then((value) =>
          value === undefined ? this.interrupt(id) : this.send(id, { kind: "answer", question, value }),
        );
    } else if (head.kind === "notice") {
      listener.notice(head.text);
    } else if (head.kind === "progress") {
      listener.progress(head.final ? "" : head.text);
      if (head.final) listener.conclude(head.text);
    } else if (head.kind === "prompt") {
      listener.prompt(head.prompt);
    } else if (head.kind === "welcome") {
      this.failures = 0;
    } else if (head.kind === "dismissed") {
      this.hangUp(`${head.text} Run the cell again to attach anew.`);
      listener.dismissed();
    }
  }
}
