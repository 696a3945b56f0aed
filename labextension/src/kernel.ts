import { magicOutcome } from "@jupyter-gpuext/hub-client";
import type { Outcome, Prompt } from "@jupyter-gpuext/hub-client";
import { KernelMessage } from "@jupyterlab/services";
import type { Kernel } from "@jupyterlab/services";
import { ask } from "./dialogs";

/** A kernel that is attached lists its session under this comm target. */
const SESSION_TARGET = "gpuext.session";

/** A line of progress. Those of one stage replace each other. */
export interface Progress {
  text: string;
  stage: string;
}

export interface Watcher {
  started?(): void;
  progress?(progress: Progress): void;
}

/** What `%gpu` has put into a message's metadata for editors. */
function forEditors<T>(metadata: object): T | undefined {
  return (metadata as { gpuext?: T }).gpuext;
}

/** Runs a `%gpu` line as no cell, so that neither the notebook nor its history changes. */
export async function runMagic(
  kernel: Kernel.IKernelConnection,
  code: string,
  watcher: Watcher = {},
): Promise<Outcome> {
  let stdout = "";
  const future = kernel.requestExecute({ code, store_history: false, allow_stdin: true, stop_on_error: true });
  future.onIOPub = (message) => {
    if (KernelMessage.isStreamMsg(message)) {
      const { name, text } = message.content;
      if (name === "stdout") stdout += text;
      else if (!stdout) watcher.progress?.({ text, stage: text }); // a notice
    } else if (KernelMessage.isExecuteInputMsg(message)) {
      watcher.started?.();
    } else if (KernelMessage.isDisplayDataMsg(message) || KernelMessage.isUpdateDisplayDataMsg(message)) {
      const progress = forEditors<Progress>(message.content.metadata);
      if (progress) watcher.progress?.(progress);
    }
  };
  future.onStdin = async (message) => {
    if (!KernelMessage.isInputRequestMsg(message)) return;
    const { prompt, password } = message.content;
    const question = forEditors<Omit<Prompt, "id">>(message.metadata);
    const value = (await ask(question ?? { text: prompt, kind: password ? "secret" : "text" })) ?? "";
    future.sendInputReply({ status: "ok", value }, message.header);
  };
  const { content } = await future.done;
  if (content.status === "ok") return magicOutcome(stdout);
  if (content.status === "error") return magicOutcome(stdout, content.evalue);
  throw new Error("A cell before it failed, so the kernel did not run this. Try again.");
}

export async function attachedSession(kernel: Kernel.IKernelConnection): Promise<string | null> {
  const { content } = await kernel.requestCommInfo({ target_name: SESSION_TARGET });
  return content.status === "ok" ? (Object.keys(content.comms)[0] ?? null) : null;
}
