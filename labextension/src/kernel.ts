import { magicOutcome, parseJson } from "@jupyter-gpuext/hub-client";
import type { Outcome, Prompt } from "@jupyter-gpuext/hub-client";
import { KernelMessage } from "@jupyterlab/services";
import type { Kernel } from "@jupyterlab/services";
import { ask } from "./dialogs";
import type { KernelsWord } from "./placement";
import type { Progress } from "./tasks";

/** A kernel lists the session of its next cell under this comm target. */
const SESSION_TARGET = "gpuext.session";

const TRIES = 3;

class Aborted extends Error {}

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
  // For a moment after a cell has failed, a kernel runs nothing.
  for (let tries = 1; ; tries++) {
    try {
      return await runOnce(kernel, code, watcher);
    } catch (error) {
      if (!(error instanceof Aborted) || tries === TRIES) throw error;
    }
  }
}

async function runOnce(kernel: Kernel.IKernelConnection, code: string, watcher: Watcher): Promise<Outcome> {
  let stdout = "";
  let noteFollowing = () => {};
  // `--resume` goes on to follow a running cell, whose output the notebook puts into that cell.
  const following = new Promise<null>((resolve) => (noteFollowing = () => resolve(null)));
  const future = kernel.requestExecute({ code, store_history: false, allow_stdin: true, stop_on_error: true });
  future.onIOPub = (message) => {
    if (KernelMessage.isStreamMsg(message)) {
      const { name, text } = message.content;
      if (stdout.includes("\n}")) return;
      if (name === "stdout") stdout += text;
      else if (!stdout) watcher.progress?.({ text, stage: text }); // a notice
      if (parseJson<Outcome>(stdout)?.backlog?.some(({ cell }) => cell)) noteFollowing();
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
  const content = (await Promise.race([future.done, following]))?.content;
  if (!content || content.status === "ok") return magicOutcome(stdout);
  if (content.status === "error") return magicOutcome(stdout, content.evalue);
  throw new Aborted("A cell before it failed, so the kernel did not run this. Try again.");
}

/** The kernel answers in its turn, so after the cells that run or wait. */
export async function whereNextCellRuns(kernel: Kernel.IKernelConnection): Promise<KernelsWord> {
  const { content } = await kernel.requestCommInfo({ target_name: SESSION_TARGET });
  const [session = null, about] = Object.entries(content.status === "ok" ? content.comms : {})[0] ?? [];
  return { session, isNew: !!(about as { is_new_kernel?: boolean } | undefined)?.is_new_kernel };
}
