import { isSameOutput, isUnfinished } from "@jupyter-gpuext/hub-client";
import type { Output, Page, PageCell, Run } from "@jupyter-gpuext/hub-client";
import { statSync } from "node:fs";
import type { NotebookCell, NotebookCellExecution, NotebookController, NotebookDocument } from "vscode";
import { CellOutputs } from "./outputs.js";
import type { Api, Ui } from "./ui.js";

/** The id in the notebook's file, which outlives the window. A notebook from before nbformat 4.5 has none. */
export function cellId(cell: NotebookCell): string {
  const { id, custom } = cell.metadata as { id?: unknown; custom?: { id?: unknown } };
  const stored = id ?? custom?.id;
  return typeof stored === "string" ? stored : `${process.pid}-${cell.document.uri.fragment}`;
}

/** VS Code saves no execution count in a notebook that names no language. Any Jupyter kernel would name it. */
export async function nameLanguage({ NotebookEdit, WorkspaceEdit, workspace }: Api, notebook: NotebookDocument) {
  const stored = notebook.metadata.metadata as { language_info?: { name?: string } } | undefined;
  if (stored?.language_info?.name) return;
  const metadata = { ...stored, language_info: { name: "python" } };
  const edit = new WorkspaceEdit();
  edit.set(notebook.uri, [NotebookEdit.updateNotebookMetadata({ ...notebook.metadata, metadata })]);
  await workspace.applyEdit(edit);
}

interface Followed {
  execution: NotebookCellExecution;
  /** Absent until it has started. */
  outputs?: Output[];
}

/** A notebook's cells, for the output that they have missed. Only an execution can change what one shows. */
export class NotebookPage implements Page {
  readonly savedAtMs: number;
  private readonly followed = new Map<NotebookCell, Followed>();

  constructor(
    private readonly ui: Ui,
    private readonly controller: NotebookController,
    private readonly notebook: NotebookDocument,
  ) {
    this.savedAtMs = statSync(notebook.uri.fsPath, { throwIfNoEntry: false })?.mtimeMs ?? 0;
  }

  cells(): PageCell[] {
    const cells = this.notebook.getCells().filter(({ kind }) => kind === this.ui.vscode.NotebookCellKind.Code);
    return cells.map((cell) => ({
      id: cellId(cell),
      source: () => cell.document.getText(),
      count: () => cell.executionSummary?.executionOrder ?? null,
      hasOutputs: () => cell.outputs.length > 0,
      show: (run) => this.show(cell, run),
      letGo: () => this.letGo(cell),
    }));
  }

  warn(text: string): void {
    this.ui.warn(text);
  }

  dispose(): void {
    for (const cell of [...this.followed.keys()]) this.letGo(cell);
  }

  private show(cell: NotebookCell, run: Run): void {
    const followed = this.followed.get(cell) ?? this.follow(cell);
    if (!followed) return;
    const { execution } = followed;
    this.followed.set(cell, followed);
    if (run.state === "waiting") return;
    if (!followed.outputs) execution.start(isUnfinished(run) ? Date.now() : undefined);
    if (!isSameOutput(followed.outputs, run.outputs)) {
      void new CellOutputs(this.ui.vscode, execution).replace(run.outputs);
    }
    followed.outputs = run.outputs;
    if (isUnfinished(run)) return;
    execution.executionOrder = run.count ?? undefined;
    execution.end(run.state === "ok");
    this.followed.delete(cell);
  }

  private follow(cell: NotebookCell): Followed | undefined {
    try {
      return { execution: this.controller.createNotebookCellExecution(cell) };
    } catch {
      return undefined; // the user has just run it
    }
  }

  private letGo(cell: NotebookCell): void {
    this.followed.get(cell)?.execution.end(undefined);
    this.followed.delete(cell);
  }
}
