import type { JupyterFrontEnd } from "@jupyterlab/application";
import { PathExt } from "@jupyterlab/coreutils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { Contents } from "@jupyterlab/services";
import type { Services } from "./context";
import { showError } from "./dialogs";

/** Keeps each session with its notebook. The hub finds a renamed file itself, but not one that crossed disks. */
export function followRenames(app: JupyterFrontEnd, tracker: INotebookTracker, { store, notebooks }: Services): void {
  const { contents, sessions } = app.serviceManager;

  async function tellHub(panel: NotebookPanel, notebook: string): Promise<void> {
    const { session } = notebooks.placement(panel);
    try {
      if (session?.notebook) await store.client.notebookMoved(session.id, { notebook });
    } catch (error) {
      void showError(`The GPU session did not follow to ${notebook}`, error);
    }
    await store.refresh();
    await Promise.all(notebooks.panels.map((one) => notebooks.look(one)));
  }

  /** Save As closes the notebook and opens the new file, which gets the kernel that the server has for its path. */
  function handOver(panel: NotebookPanel, path: string): void {
    const connection = panel.sessionContext.session;
    const isTaken = [...sessions.running()].some((one) => one.path === path);
    if (!connection || isTaken || notebooks.placement(panel).where !== "box") return;
    panel.context.model.dirty = false; // its changes are in the new file
    void Promise.allSettled([connection.setPath(path), connection.setName(PathExt.basename(path))]);
    void tellHub(panel, path);
  }

  // Connected now, so that they hear of a save before JupyterLab closes the notebook.
  const watchers = new Set<(change: Contents.IChangedArgs) => void>();
  contents.fileChanged.connect((_, change) => {
    if (change.type === "rename" && store.state.sessions?.length) void store.refresh();
    for (const watcher of watchers) watcher(change);
  });
  tracker.widgetAdded.connect((_, panel) => {
    const { context } = panel;
    context.pathChanged.connect(() => void tellHub(panel, context.localPath));
    // JupyterLab has no signal for Save As. Other files may be saved while its dialog is open.
    const saveAs = context.saveAs.bind(context);
    context.saveAs = async () => {
      let isWriting = false;
      const onState = (_: unknown, state: string) => (isWriting = state === "started");
      const onSaved = ({ type, newValue }: Contents.IChangedArgs) => {
        const path = type === "save" && newValue?.type === "notebook" ? newValue.path : undefined;
        if (isWriting && path && !tracker.find((one) => one.context.path === path)) handOver(panel, path);
      };
      context.saveState.connect(onState);
      watchers.add(onSaved);
      try {
        return await saveAs();
      } finally {
        context.saveState.disconnect(onState);
        watchers.delete(onSaved);
      }
    };
  });
}
