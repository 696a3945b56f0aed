import { lacksMagic } from "@jupyter-gpuext/hub-client";
import { KernelMessage } from "@jupyterlab/services";
import type { Kernel } from "@jupyterlab/services";
import { ask } from "./dialogs";

/** A kernel that is attached lists its session under this comm target. */
const SESSION_TARGET = "gpuext.session";
const CONFIRM = / \[y\/N\] $/;
const NOT_INSTALLED =
  "This notebook's kernel does not know `%gpu`. Install jupyter-gpuext in the kernel's environment, and restart it.";

export interface Watcher {
  started?(): void;
  progress?(text: string): void;
}

export interface Said {
  text: string;
  warnings: string[];
}

/** Runs a `%gpu` line as no cell, so that neither the notebook nor its history changes. */
export async function runMagic(kernel: Kernel.IKernelConnection, code: string, watcher: Watcher = {}): Promise<Said> {
  const printed = { stdout: "", stderr: "" };
  const future = kernel.requestExecute({ code, store_history: false, allow_stdin: true, stop_on_error: true });
  future.onIOPub = (message) => {
    if (KernelMessage.isStreamMsg(message)) {
      printed[message.content.name] += message.content.text;
    } else if (KernelMessage.isExecuteInputMsg(message)) {
      watcher.started?.();
    } else if (KernelMessage.isDisplayDataMsg(message) || KernelMessage.isUpdateDisplayDataMsg(message)) {
      const text = message.content.data["text/plain"];
      if (typeof text === "string") watcher.progress?.(text.replace(/…$/, ""));
    }
  };
  future.onStdin = async (message) => {
    if (!KernelMessage.isInputRequestMsg(message)) return;
    const { prompt, password } = message.content;
    const kind = password ? "secret" : CONFIRM.test(prompt) ? "confirm" : "text";
    const value = (await ask({ text: prompt.replace(CONFIRM, ""), kind })) ?? "";
    future.sendInputReply({ status: "ok", value }, message.header);
  };
  const { content } = await future.done;
  if (content.status === "ok") {
    return { text: printed.stdout.trim(), warnings: printed.stderr.split("\n").filter(Boolean) };
  }
  if (content.status !== "error")
    throw new Error("A cell before it failed, so the kernel did not run this. Try again.");
  throw new Error(lacksMagic(content.evalue) ? NOT_INSTALLED : content.evalue);
}

export async function attachedSession(kernel: Kernel.IKernelConnection): Promise<string | null> {
  const { content } = await kernel.requestCommInfo({ target_name: SESSION_TARGET });
  return content.status === "ok" ? (Object.keys(content.comms)[0] ?? null) : null;
}
