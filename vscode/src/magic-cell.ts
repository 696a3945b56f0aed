import { failureOf } from "@jupyter-gpuext/hub-client";
import type { Prompt, Schemas } from "@jupyter-gpuext/hub-client";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import type { Content } from "./outputs.js";
import { AWAY_FROM_FOLDER } from "./program.js";
import type { Tie } from "./ties.js";

/** Python decides whether it really has, since such a line may be in a string. */
export function mayHaveMagic(code: string): boolean {
  return /^\s*%gpu\b|^\s*%%local\b|^\s*%%gpu\b(?![ \t]+(setup|torchrun)\b)/m.test(code);
}

/** What `gpuext editor cell` needs of the editor. */
export interface MagicHost {
  output(type: string, content: Content): void;
  progress(text: string): void;
  showView(): void;
  ask(prompt: Prompt): Promise<string | null>;
  /** Runs code on the box, and says whether it succeeded. */
  code(code: string): Promise<boolean>;
  relay(): Promise<string>;
  attached(tie: Tie): Promise<void>;
}

type Message =
  | { kind: "stream"; name: string; text: string }
  | { kind: "display"; data: Record<string, string> }
  | { kind: "progress"; text: string }
  | { kind: "show_view" | "relay" }
  | { kind: "ask"; prompt: Prompt }
  | { kind: "code"; code: string }
  | ({ kind: "attached" } & Tie)
  | { kind: "done"; is_ok: boolean }
  | { kind: "failed"; error: Schemas["ErrorInfo"] };

/** Has `gpuext` run a cell with `%gpu` lines. False if code between them failed, and a verb that fails throws. */
export async function runMagicCell(
  [program = "", ...words]: string[],
  cell: { code: string; notebook: string },
  host: MagicHost,
  signal: AbortSignal,
): Promise<boolean> {
  signal.throwIfAborted();
  const child = spawn(program, [...words, "editor", "cell"], { ...AWAY_FROM_FOLDER, windowsHide: true });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  const send = (value: unknown) => child.stdin.write(`${JSON.stringify(value ?? null)}\n`);
  const stop = () => child.kill();
  let complaint = "";
  child.stderr.on("data", (data: Buffer) => (complaint += data.toString()));
  child.stdin.on("error", () => undefined); // its output ends too
  const closed = once(child, "close").catch((error: Error) => (complaint = error.message));
  signal.addEventListener("abort", stop);
  try {
    send(cell);
    for await (const line of lines) {
      const message = JSON.parse(line) as Message;
      if (message.kind === "done") return message.is_ok;
      if (message.kind === "failed") throw failureOf(message.error);
      if (message.kind === "stream") host.output("stream", message);
      else if (message.kind === "display") host.output("display_data", { data: message.data, metadata: {} });
      else if (message.kind === "progress") host.progress(message.text);
      else if (message.kind === "show_view") host.showView();
      else if (message.kind === "relay") send(await host.relay());
      else if (message.kind === "ask") send(await host.ask(message.prompt));
      else if (message.kind === "attached") send(await host.attached(message));
      else if (message.kind === "code") {
        const isOk = await host.code(message.code);
        if (!isOk) return false;
        send(isOk);
      }
    }
    await closed;
    if (signal.aborted) throw new Error("Interrupted.");
    const cause = complaint.trim().split("\n").at(-1) || "gpuext ended in the middle of this cell.";
    throw new Error(`${cause} Run \`gpuext doctor\` in a terminal.`);
  } finally {
    signal.removeEventListener("abort", stop);
    child.stdin.end();
    host.progress("");
  }
}
