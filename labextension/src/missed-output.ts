import { isSameOutput, isUnfinished, MissedOutput } from "@jupyter-gpuext/hub-client";
import type { HubStore, Output, PageCell, Run } from "@jupyter-gpuext/hub-client";
import type { ICodeCellModel } from "@jupyterlab/cells";
import type { IOutput } from "@jupyterlab/nbformat";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel, KernelMessage } from "@jupyterlab/services";
import { showError } from "./dialogs";
import { notify } from "./notify";

const KERNEL_IS_GONE = ["restarting", "autorestarting", "dead"];

/** For as long as the notebook is open, puts the output that it has missed into its cells. */
export async function restoreMissedOutput(panel: NotebookPanel, store: HubStore): Promise<void> {
  const { context, sessionContext } = panel;
  await context.ready;
  if (panel.isDisposed) return;
  const missed = new MissedOutput(store.client, {
    savedAtMs: Date.parse(context.contentsModel?.last_modified ?? "") || 0,
    cells: () => [...context.model.cells].filter((cell): cell is ICodeCellModel => cell.type === "code").map(pageCell),
    warn: (text) => notify(`${panel.title.label}: ${text}`, "warning"),
  });
  const kernelId = () => sessionContext.session?.kernel?.id;
  const ofKernel = () => store.state.sessions?.find((one) => one.kernel && one.kernel === kernelId());

  const watch = (kernel: Kernel.IKernelConnection | null | undefined) => {
    if (!kernel) return;
    kernel.anyMessage.connect((_, { msg }) => noteMessage(missed, msg));
    // Every Interrupt button and command ends here, and JupyterLab has no signal for it.
    const interruptKernel = kernel.interrupt.bind(kernel);
    kernel.interrupt = async () => {
      if (missed.isFollowing) await store.refresh();
      // An attached kernel passes it on, and a second one would hit the cell's clean-up.
      if (missed.isFollowing && !ofKernel()?.attached) {
        missed.interrupt().catch((error: unknown) => showError("Could not interrupt", error));
      }
      return interruptKernel();
    };
  };
  watch(sessionContext.session?.kernel);
  sessionContext.kernelChanged.connect((_, { newValue }) => {
    missed.cut();
    watch(newValue);
  });
  sessionContext.statusChanged.connect((_, status) => KERNEL_IS_GONE.includes(status) && missed.cut());

  let noteSaved: () => void;
  context.saveState.connect((_, state) => {
    if (state === "started") noteSaved = missed.saving();
    else if (state === "completed") noteSaved?.();
  });
  context.model.contentChanged.connect(() => missed.changed());

  let isKnown = false;
  const find = () => {
    if (isKnown || !store.state.sessions || store.state.error) return;
    isKnown = true;
    store.client.sessionOfNotebook(context.localPath, kernelId()).then(
      (session) => session && missed.use(session.id),
      () => (isKnown = false),
    );
  };
  const unsubscribe = store.subscribe((event) => {
    find();
    const session = ofKernel();
    if (session) void missed.use(session.id);
    if (event?.type === "state") missed.sessionChanged(event.session);
  });
  find();
  panel.disposed.connect(() => {
    unsubscribe();
    missed.dispose();
  });
}

function noteMessage(missed: MissedOutput, { header, parent_header, metadata, content }: KernelMessage.IMessage): void {
  const request = (parent_header as Partial<KernelMessage.IHeader>).msg_id ?? "";
  if (header.msg_type === "execute_request" && typeof metadata.cellId === "string") {
    missed.asked(metadata.cellId, header.msg_id);
  } else if (header.msg_type === "execute_input") {
    missed.started(request);
  } else if (header.msg_type === "execute_reply") {
    missed.ended(request, (content as { status: string }).status.startsWith("abort"));
  }
}

/** It leaves the cell's trust as it is, and sets nothing that is right already, which would make the notebook dirty. */
function pageCell(cell: ICodeCellModel): PageCell {
  const setState = (state: "running" | "idle") => {
    if (cell.executionState !== state) cell.executionState = state;
  };
  return {
    id: cell.id,
    source: () => cell.sharedModel.getSource(),
    count: () => cell.executionCount,
    hasOutputs: () => cell.outputs.length > 0,
    letGo: () => setState("idle"),
    show: (run: Run) => {
      const additions = additionsTo(cell.outputs.toJSON(), run.outputs);
      if (!additions) cell.outputs.clear();
      const outputs = (additions ?? run.outputs) as IOutput[];
      for (const output of outputs) cell.outputs.add(output);
      const count = isUnfinished(run) ? null : run.count;
      if (cell.executionCount !== count) cell.executionCount = count;
      setState(isUnfinished(run) ? "running" : "idle");
    },
  };
}

/** What makes `wanted` of `held`, so that a plot is not drawn again for each line below it. Null if nothing does. */
function additionsTo(held: Output[], wanted: Output[]): Output[] | null {
  const index = held.findIndex((output, at) => !isSameOutput(output, wanted[at]));
  if (index < 0) return wanted.slice(held.length);
  const [last, next] = [held[index]!, wanted[index]];
  if (index < held.length - 1 || typeof last.text !== "string" || typeof next?.text !== "string") return null;
  if (last.name !== next.name || !last.text.endsWith("\n") || !next.text.startsWith(last.text)) return null;
  return [{ ...next, text: next.text.slice(last.text.length) }, ...wanted.slice(held.length)];
}
