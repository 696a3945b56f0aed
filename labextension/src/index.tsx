import { ILayoutRestorer } from "@jupyterlab/application";
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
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
import { Moves } from "./moves";
import { announceNews } from "./news";
import { Notebooks } from "./notebooks";
import { Sidebar } from "./panel/sidebar";
import { followRenames } from "./renames";
import { Tasks } from "./tasks";
import { keepFileListOffComms } from "./tree-page";

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  palette: ICommandPalette | null,
  launcher: ILauncher | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null,
): void {
  keepFileListOffComms(app.serviceManager.kernels);
  const store = connect(app.serviceManager.serverSettings);
  // Its parts call on each other, but only once all are made.
  const services = {
    store,
    notebooks: new Notebooks(app, tracker, store),
    tasks: new Tasks(() => sidebar.reveal(app.shell)),
    show: (tab) => sidebar.reveal(app.shell, tab),
  } as Services;
  services.actions = new Actions(app, services);
  services.moves = new Moves(services);
  const sidebar = new Sidebar(services);
  const widget = (element: React.ReactElement) =>
    ReactWidget.create(<ServicesContext.Provider value={services}>{element}</ServicesContext.Provider>);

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
  followRenames(app, tracker, services);
  announceNews(store, services.actions, () => services.show("Sessions"));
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
