import { askPlace } from "@jupyter-gpuext/hub-client";
import type { AskText, Place } from "@jupyter-gpuext/hub-client";
import { ILayoutRestorer } from "@jupyterlab/application";
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, InputDialog } from "@jupyterlab/apputils";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";
import { Actions } from "./actions";
import { addCommands, NEW_NOTEBOOK } from "./commands";
import { connect } from "./connection";
import { ServicesContext } from "./context";
import type { Services } from "./context";
import { TotalPerHour, WhereCellsRun } from "./indicators";
import { restoreMissedOutput } from "./missed-output";
import { announceNews } from "./news";
import { Notebooks } from "./notebooks";
import { Sidebar } from "./panel/sidebar";

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  palette: ICommandPalette | null,
  launcher: ILauncher | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null,
): void {
  const store = connect(app.serviceManager.serverSettings);
  const actions = new Actions(app, store);
  const services: Services = {
    store,
    notebooks: new Notebooks(app, tracker, store, actions),
    actions,
    show: (tab) => sidebar.reveal(tab, app.shell),
    attachTo: (place) => void attachTo(place),
  };
  const sidebar = new Sidebar(services);
  const widget = (element: React.ReactElement) =>
    ReactWidget.create(<ServicesContext.Provider value={services}>{element}</ServicesContext.Provider>);

  async function attachTo(place: "local" | Place): Promise<void> {
    const ask: AskText = async (title, label) => (await InputDialog.getText({ title, label })).value;
    const choice = place === "local" ? { target: place } : await askPlace(place, ask);
    if (!choice) return;
    services.show("Sessions");
    await services.notebooks.attach([choice.target, ...(choice.gpus ? ["--gpus", choice.gpus] : [])], false);
  }

  app.shell.add(sidebar, "left", { rank: 250 });
  restorer?.add(sidebar, sidebar.id);
  for (const command of addCommands(app, services)) palette?.addItem({ command, category: "GPU" });
  launcher?.add({ command: NEW_NOTEBOOK, args: { isLauncher: true }, category: "Notebook", rank: 50 });
  statusBar?.registerStatusItem("gpuext:total", { item: widget(<TotalPerHour />), align: "right", rank: 5 });
  tracker.widgetAdded.connect((_, panel) => {
    const item = widget(<WhereCellsRun panel={panel} />);
    if (!panel.toolbar.insertAfter("cellType", "gpuext", item)) panel.toolbar.addItem("gpuext", item);
    void restoreMissedOutput(panel, store);
  });
  announceNews(store, actions, () => services.show("Sessions"));
  void app.restored.then(() => store.start());
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "jupyter-gpuext:plugin",
  description: "Rent a GPU for a notebook, and see what it costs.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILauncher, IStatusBar, ILayoutRestorer],
  activate,
};

export default plugin;
