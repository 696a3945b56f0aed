import { PageConfig } from "@jupyterlab/coreutils";
import type { Kernel } from "@jupyterlab/services";

/**
 * Notebook 7.7's file list starts the kernel of a new notebook, and leaves its connection to that open. With no widgets
 * of its own, it answers each that the kernel makes by closing it, and the buttons in the notebook's tab go dead.
 */
export function keepFileListOffComms(kernels: Kernel.IManager): void {
  if (PageConfig.getOption("notebookPage") !== "tree") return;
  const connectTo = kernels.connectTo.bind(kernels);
  kernels.connectTo = (options) => connectTo({ ...options, handleComms: false });
}
