import type { Output } from "@jupyter-gpuext/hub-client";
import type { NotebookCellExecution, NotebookCellOutput, NotebookCellOutputItem } from "vscode";
import type { Api } from "./ui.js";

/** Of a Jupyter message that makes output. */
export interface Content {
  name?: string;
  text?: string;
  data?: Record<string, unknown>;
  metadata?: object;
  execution_count?: number;
  transient?: { display_id?: string };
  wait?: boolean;
  ename?: string;
  evalue?: string;
  traceback?: string[];
}

/** It needs the Jupyter extension's renderer, and a kernel of that extension's. The bundle's text shows instead. */
const WIDGET = "application/vnd.jupyter.widget-view+json";

/** Turns one cell's messages into its outputs, as the .ipynb serializer expects them. */
export class CellOutputs {
  private stream?: { name: string; output: NotebookCellOutput };
  private clearsNext = false;
  private readonly displays = new Map<string, NotebookCellOutput[]>();

  constructor(
    private readonly vscode: Api,
    private readonly execution: NotebookCellExecution,
  ) {}

  add(type: string, content: Content): void {
    const display = content.transient?.display_id ?? "";
    if (type === "clear_output") {
      this.clearsNext = true;
      if (!content.wait) this.clearIfDue();
    } else if (type === "update_display_data") {
      for (const output of this.displays.get(display) ?? [])
        void this.execution.replaceOutputItems(this.items(content), output);
    } else if (type === "stream") {
      this.print(content.name ?? "stdout", content.text ?? "");
    } else if (type === "error" || type === "display_data" || type === "execute_result") {
      const output = this.append(this.output(type, content));
      if (display) this.displays.set(display, [...(this.displays.get(display) ?? []), output]);
    }
  }

  /** With outputs as a notebook file keeps them. */
  replace(outputs: Output[]): Thenable<void> {
    return this.execution.replaceOutput(outputs.map((one) => this.output(one.output_type, one as Content)));
  }

  private output(outputType: string, content: Content): NotebookCellOutput {
    const { NotebookCellOutput: CellOutput, NotebookCellOutputItem: Item } = this.vscode;
    if (outputType === "stream") {
      const { name, text = "" } = content;
      return new CellOutput([name === "stderr" ? Item.stderr(text) : Item.stdout(text)], { outputType });
    }
    if (outputType === "error") {
      const { ename = "Error", evalue = "", traceback = [evalue] } = content;
      const item = Item.error({ name: ename, message: evalue, stack: traceback.join("\n") });
      return new CellOutput([item], { outputType, originalError: { ename, evalue, traceback } });
    }
    const about = { outputType, executionCount: content.execution_count, metadata: content.metadata };
    return new CellOutput(this.items(content), about);
  }

  private print(name: string, text: string): void {
    const output = this.output("stream", { name, text });
    this.clearIfDue();
    if (this.stream?.name === name) void this.execution.appendOutputItems(output.items, this.stream.output);
    else this.stream = { name, output: this.append(output) };
  }

  private append(output: NotebookCellOutput): NotebookCellOutput {
    this.clearIfDue();
    this.stream = undefined;
    void this.execution.appendOutput(output);
    return output;
  }

  private clearIfDue(): void {
    if (!this.clearsNext) return;
    this.clearsNext = false;
    this.stream = undefined;
    this.displays.clear();
    void this.execution.clearOutput();
  }

  private items({ data = {} }: Content): NotebookCellOutputItem[] {
    const { NotebookCellOutputItem: Item } = this.vscode;
    return Object.entries(data)
      .filter(([mime]) => mime !== WIDGET)
      .map(([mime, value]) => {
        if (typeof value !== "string") return Item.json(value, mime);
        const isBinary = /^(image\/(?!svg)|application\/pdf)/.test(mime);
        return isBinary ? new Item(Buffer.from(value, "base64"), mime) : Item.text(value, mime);
      });
  }
}
