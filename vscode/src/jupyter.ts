import { lacksMagic, magicLine, warningsAmong } from "@jupyter-gpuext/hub-client";
import type { Following, HubStore } from "@jupyter-gpuext/hub-client";
import type { Jupyter, Kernel } from "@vscode/jupyter-extension";
import type { Uri } from "vscode";
import type { Api } from "./ui.js";

const EXTENSION = "ms-toolsai.jupyter";
const TOO_OLD =
  "This needs a newer Jupyter extension, one with its kernel API. Update it, or type `%gpu attach` in a cell.";
const NOT_INSTALLED =
  "The notebook's kernel does not know `%gpu`. Install jupyter-gpuext in its environment, and restart it.";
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

/** The extension leaves `input()` in such code unanswered for ever, so questions come by the hub's events instead. */
export async function runMagic(
  vscode: Api,
  kernel: Kernel,
  store: Pick<HubStore, "subscribe">,
  words: string[],
  { onEvent, signal }: Required<Following>,
): Promise<{ message: string; warnings: string[] }> {
  const [cancelling, printed] = [new vscode.CancellationTokenSource(), { stdout: "", stderr: "" }];
  signal.addEventListener("abort", () => cancelling.cancel());
  const unsubscribe = store.subscribe(
    (event) => event && ["prompt", "progress"].includes(event.type) && onEvent(event),
  );
  try {
    for await (const output of kernel.executeCode(magicLine(...words, "--ask-elsewhere"), cancelling.token)) {
      for (const { mime, data } of output.items) {
        const stream = /\.(stdout|stderr)$/.exec(mime)?.[1] as keyof typeof printed | undefined;
        if (stream) printed[stream] += new TextDecoder().decode(data);
      }
    }
    signal.throwIfAborted();
  } catch (error) {
    throw lacksMagic(`${String(error)} ${printed.stderr}`) ? new Error(NOT_INSTALLED) : error;
  } finally {
    unsubscribe();
    cancelling.dispose();
  }
  return { message: printed.stdout.trim(), warnings: warningsAmong(printed.stderr.split("\n")) };
}
