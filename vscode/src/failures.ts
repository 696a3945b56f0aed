import { Declined } from "@jupyter-gpuext/hub-client";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { AWAY_FROM_FOLDER, NotInstalled } from "./program.js";
import { plain } from "./ui.js";
import type { Ui } from "./ui.js";

/** `wheels` is the folder with the package that came with the extension, so that no index is asked for that name. */
export async function reportFailure(ui: Ui, error: unknown, wheels: string, session?: string): Promise<void> {
  const { window, tasks, commands, Task, TaskScope, ProcessExecution } = ui.vscode;
  if (error instanceof Declined) return;
  if (!(error instanceof NotInstalled)) return ui.fail(error, session);
  const python = error.python;
  const way = await window.showErrorMessage(plain(error.message), `Install with ${python}`, "Set Its Path");
  if (way === "Set Its Path") return void commands.executeCommand("workbench.action.openSettings", "gpuext.path");
  if (!way) return;
  const wheel = join(wheels, readdirSync(wheels).find((name) => name.endsWith(".whl")) ?? "");
  const installing = new ProcessExecution(python, ["-m", "pip", "install", wheel], AWAY_FROM_FOLDER);
  await tasks.executeTask(
    new Task({ type: "gpuext" }, TaskScope.Global, "Install jupyter-gpuext", "GPU", installing, []),
  );
}
