import { followingHints } from "@jupyter-gpuext/hub-client";
import type { Session } from "@jupyter-gpuext/hub-client";
import { realpathSync } from "node:fs";
import type { NotebookDocument, OutputChannel } from "vscode";
import type { Attacher } from "./attach.js";
import type { Controller } from "./controller.js";
import type { Hub } from "./hub.js";
import { kernelOf, runMagic } from "./jupyter.js";
import { costText, DAYS, logText } from "./reports.js";
import type { Sessions } from "./sessions.js";
import type { Terminals } from "./terminals.js";
import type { Node } from "./tree.js";
import type { Ui } from "./ui.js";

export interface Parts {
  extension: string;
  ui: Ui;
  hub: Hub;
  sessions: Sessions;
  attacher: Attacher;
  controller: Controller;
  terminals: Terminals;
  reports: OutputChannel;
}

export type Command = (node?: Partial<Node>) => Promise<unknown>;

/** By name, without `gpuext.` in front. */
export function commands(parts: Parts): Record<string, Command> {
  const { ui, hub, sessions, attacher, controller, terminals, reports } = parts;
  const { window, workspace } = ui.vscode;

  /** An interactive window's input box is a text editor, beside its notebook. */
  function activeNotebook(): NotebookDocument | undefined {
    const isInteractive = window.activeTextEditor?.document.uri.scheme === "vscode-interactive-input";
    const windows = window.visibleNotebookEditors.filter(({ notebook }) => notebook.notebookType === "interactive");
    return (window.activeNotebookEditor ?? (isInteractive ? windows[0] : undefined))?.notebook;
  }

  function onSession(run: (session: Session, node?: Partial<Node>) => Promise<unknown>): Command {
    return async (node) => {
      const uri = activeNotebook()?.uri;
      const path = uri?.scheme === "file" && realpathSync(uri.fsPath);
      const session = await sessions.one((one) => (node?.session ? one.id === node.session : one.notebook === path));
      if (node?.session && session.id !== node.session) throw new Error("That session has ended.");
      return run(session, node);
    };
  }

  async function attach(target?: string): Promise<unknown> {
    const notebook = activeNotebook();
    const open = window.activeTextEditor && workspace.getWorkspaceFolder(window.activeTextEditor.document.uri);
    if (!notebook) return attacher.folder(open?.uri.fsPath, target);
    const isOurs = (await controller.sessionOf(notebook)) || !(await attacher.throughJupyter(notebook, target));
    return isOurs && controller.attach(notebook, parts.extension, target);
  }

  async function detach(): Promise<void> {
    const notebook = activeNotebook();
    if (!notebook) throw new Error("Open the notebook that is to be detached. For a folder, use GPU: Shut Down.");
    const session = await controller.sessionOf(notebook);
    if (session) {
      await onSession(sessions.down)({ session }); // there is no kernel on the laptop to take the variables
      return controller.forget(notebook);
    }
    const kernel = await kernelOf(ui.vscode, notebook.uri);
    if (!kernel) throw new Error("This notebook is not attached.");
    await hub.start();
    const attempt = () =>
      ui.follow("Detaching", (following) => runMagic(ui.vscode, kernel, hub.store, ["detach"], following));
    ui.tell(await followingHints(attempt, sessions.hintHandlers("Could not detach")));
  }

  function report(text: string): void {
    reports.replace(text);
    reports.show(true);
  }

  return {
    attach: () => attach(),
    attachSsh: () => attach("ssh"),
    attachSlurm: () => attach("slurm"),
    attachKubernetes: () => attach("k8s"),
    detach,
    sleep: onSession(sessions.sleep),
    wake: onSession(sessions.wake),
    checkpoint: onSession(sessions.checkpoint),
    restore: onSession((session, node) => sessions.restore(session, node?.checkpoint)),
    sync: onSession(sessions.sync),
    forward: onSession(sessions.forward),
    limits: onSession(sessions.limits),
    terminal: onSession(terminals.open),
    remoteSsh: onSession(terminals.remoteSsh),
    runFile: terminals.runFile,
    costs: async () => report(costText(await hub.client.cost(`${DAYS}d`))),
    logs: async (node) => {
      const id = node?.session ?? ((await onSession((session) => Promise.resolve(session.id))()) as string);
      report(logText(await hub.client.logs(id)));
    },
    addKey: () => sessions.addKey(),
    down: onSession(sessions.down),
    downAll: sessions.downAll,
  };
}
