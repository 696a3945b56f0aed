import { Declined, magicLine, magicOutcome, messageOf } from "@jupyter-gpuext/hub-client";
import type { Following, HubStore, Outcome, Session } from "@jupyter-gpuext/hub-client";
import type { Jupyter, Kernel } from "@vscode/jupyter-extension";
import type { Uri } from "vscode";
import type { Api, Ui } from "./ui.js";

const EXTENSION = "ms-toolsai.jupyter";
const TOO_OLD =
  "This needs a newer Jupyter extension, one with its kernel API. Update it, or type `%gpu attach` in a cell.";
const FIRST_YEAR = 2024;

export function hasJupyter(vscode: Api): boolean {
  return vscode.extensions.getExtension(EXTENSION) !== undefined;
}

/** The extension hands out none until the user has run a cell in it. */
export async function kernelOf(vscode: Api, notebook: Uri): Promise<Kernel | undefined> {
  const extension = vscode.extensions.getExtension<Jupyter>(EXTENSION);
  if (!extension) return undefined;
  const year = parseInt((extension.packageJSON as { version: string }).version);
  const kernels = year >= FIRST_YEAR ? (await extension.activate()).kernels : undefined;
  if (!kernels?.getKernel) throw new Error(TOO_OLD);
  const kernel = await kernels.getKernel(notebook);
  if (kernel && kernel.language !== "python") throw new Error("Only a Python kernel can be attached.");
  return kernel;
}

/** Code that the extension has queued behind a cell cannot be taken back, so it is sent only when none runs. */
export async function untilKernelIsFree(
  ui: Ui,
  store: Pick<HubStore, "subscribe" | "session" | "refresh" | "client">,
  { id, name, state }: Session,
): Promise<void> {
  if (state !== "busy") return;
  const way = await ui.agree(`A cell of ${name} is running`, "It has to end first.", "Wait for It", "Interrupt It");
  if (way === "Interrupt It") await store.client.act(id, "interrupt");
  await store.refresh();
  const wait = ({ signal }: Required<Following>) =>
    new Promise<{ warnings: [] }>((resolve, reject) => {
      const look = () => {
        if (store.session(id)?.state === "busy" && !signal.aborted) return;
        unsubscribe();
        if (signal.aborted) reject(new Declined());
        else resolve({ warnings: [] });
      };
      const unsubscribe = store.subscribe(look);
      signal.addEventListener("abort", look);
      look();
    });
  await ui.follow("Waiting for the running cell to end", wait, true);
}

/** The extension leaves `input()` in such code unanswered for ever, so questions come by the hub's events instead. */
export async function runMagic(
  vscode: Api,
  kernel: Kernel,
  store: Pick<HubStore, "subscribe">,
  words: string[],
  { onEvent, signal }: Required<Following>,
): Promise<Outcome> {
  const code = magicLine(...words, "--ask-elsewhere");
  const cancelling = new vscode.CancellationTokenSource();
  signal.addEventListener("abort", () => cancelling.cancel());
  const unsubscribe = store.subscribe(
    (event) => event && ["prompt", "progress", "notice"].includes(event.type) && onEvent(event),
  );
  let stdout = "";
  let failure: string | undefined;
  try {
    for await (const { items } of kernel.executeCode(code, cancelling.token)) {
      for (const { mime, data } of items) if (mime.endsWith(".stdout")) stdout += new TextDecoder().decode(data);
    }
  } catch (error) {
    failure = messageOf(error);
  } finally {
    unsubscribe();
    cancelling.dispose();
  }
  signal.throwIfAborted();
  return magicOutcome(stdout, failure);
}
