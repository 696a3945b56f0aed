import { followingHints } from "@jupyter-gpuext/hub-client";
import type { Session } from "@jupyter-gpuext/hub-client";
import type { NotebookDocument, OutputChannel } from "vscode";
import type { Attacher } from "./attach.js";
import type { Controller } from "./controller.js";
import type { Files } from "./files.js";
import type { Hub } from "./hub.js";
import { kernelOf, runMagic, untilKernelIsFree } from "./jupyter.js";
import type { Choice } from "./offer-pick.js";
import { costText, DAYS, logText } from "./reports.js";
import type { Scripts } from "./scripts.js";
import type { Sessions } from "./sessions.js";
import type { Terminals } from "./terminals.js";
import { realPath } from "./ties.js";
import type { Ties } from "./ties.js";
import type { Subject } from "./tree.js";
import type { Ui } from "./ui.js";

export interface Parts {
  ui: Ui;
  hub: Hub;
  ties: Ties;
  sessions: Sessions;
  files: Files;
  attacher: Attacher;
  controller: Controller;
  terminals: Terminals;
  scripts: Scripts;
  reports: OutputChannel;
}

export type Command = (subject?: Subject) => Promise<unknown>;

/** By name, without `gpuext.` in front. */
export function commands(parts: Parts): Record<string, Command> {
  const { ui, hub, ties, sessions, files, attacher, controller, terminals, scripts, reports } = parts;
  const { window, workspace, Uri } = ui.vscode;

  /** An interactive window's input box is a text editor, beside its notebook. */
  function activeNotebook(): NotebookDocument | undefined {
    const isInteractive = window.activeTextEditor?.document.uri.scheme === "vscode-interactive-input";
    const windows = window.visibleNotebookEditors.filter(({ notebook }) => notebook.notebookType === "interactive");
    return (window.activeNotebookEditor ?? (isInteractive ? windows[0] : undefined))?.notebook;
  }

  /** With `orEnded`, the command is of use after Shut Down too. */
  function onSession(run: (session: Session, item?: string) => Promise<unknown>, orEnded = false): Command {
    return async (subject) => {
      if (subject?.session) return run(await sessions.byId(subject.session), subject.item);
      const notebook = activeNotebook();
      const own = notebook && (await ties.sessionOf(notebook.uri));
      return run(own && orEnded ? own : await sessions.one(({ id }) => id === own?.id), subject?.item);
    };
  }

  async function attach(choice?: Choice, notebook = activeNotebook()): Promise<unknown> {
    const open = window.activeTextEditor && workspace.getWorkspaceFolder(window.activeTextEditor.document.uri);
    if (!notebook) return attacher.folder(open?.uri.fsPath, choice);
    const isOurs = (await controller.runs(notebook)) || !(await attacher.throughJupyter(notebook, choice));
    return isOurs && controller.attach(notebook, choice);
  }

  async function resume(session: Session): Promise<unknown> {
    if (!session.notebook) return attacher.folder(session.folder, { resume: session });
    const uri = Uri.file(session.notebook);
    const isIt = (one: NotebookDocument) => one.uri.scheme === "file" && realPath(one.uri.fsPath) === session.notebook;
    const notebook = workspace.notebookDocuments.find(isIt) ?? (await workspace.openNotebookDocument(uri));
    await window.showNotebookDocument(notebook);
    return attach({ resume: session }, notebook);
  }

  async function detach(): Promise<void> {
    const notebook = activeNotebook();
    if (!notebook) throw new Error("Open the notebook that is to be detached. For a folder, use GPU: Shut Down.");
    const tie = await ties.inUse(notebook.uri);
    // There is no kernel on the laptop to take the variables.
    if (tie) return sessions.down(await sessions.byId(tie.session));
    const kernel = await kernelOf(ui.vscode, notebook.uri);
    if (!kernel) throw new Error("This notebook is not attached.");
    await hub.start();
    const session = await ties.sessionOf(notebook.uri);
    if (session) await untilKernelIsFree(ui, hub.store, session);
    const attempt = () =>
      ui.follow("Detaching", (following) => runMagic(ui.vscode, kernel, hub.store, ["detach"], following), true);
    ui.tell(await followingHints(attempt, sessions.hintHandlers("Could not detach", session)));
  }

  function report(text: string): void {
    reports.replace(text);
    reports.show(true);
  }

  return {
    attach: () => attach(),
    attachSsh: () => attach({ target: "ssh" }),
    attachSlurm: () => attach({ target: "slurm" }),
    attachKubernetes: () => attach({ target: "k8s" }),
    resume: onSession(resume, true),
    detach,
    sleep: onSession(sessions.sleep),
    wake: onSession(sessions.wake),
    interrupt: onSession(sessions.interrupt),
    checkpoint: onSession(sessions.checkpoint),
    restore: onSession(sessions.restore),
    sync: onSession(sessions.sync),
    trash: onSession(files.trash, true),
    ownFiles: onSession(files.own, true),
    openConflict: onSession(files.openConflict),
    keepOriginal: onSession(files.keep("original")),
    keepCopy: onSession(files.keep("copy")),
    forward: onSession(sessions.forward),
    removePort: onSession(sessions.removePort),
    limits: onSession(sessions.limits),
    terminal: onSession(terminals.open),
    remoteSsh: onSession(terminals.remoteSsh),
    runFile: scripts.runFile,
    costs: async () => report(costText(await hub.client.cost(`${DAYS}d`))),
    logs: onSession(async ({ id }) => report(logText(await hub.client.logs(id))), true),
    addKey: (subject) => sessions.addKey(subject?.item),
    down: onSession(sessions.down),
    downAll: sessions.downAll,
  };
}
