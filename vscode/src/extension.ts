import * as vscode from "vscode";
import { Attacher } from "./attach.js";
import { commands } from "./commands.js";
import { Controller } from "./controller.js";
import { reportFailure } from "./failures.js";
import { Hub } from "./hub.js";
import { announceNews } from "./news.js";
import { execute, startProgram } from "./program.js";
import { Sessions } from "./sessions.js";
import { showStatus } from "./status.js";
import { Terminals } from "./terminals.js";
import { SessionTree } from "./tree.js";
import { Ui } from "./ui.js";

export function activate(context: vscode.ExtensionContext): void {
  const hub = new Hub(() => startProgram(vscode, execute), context.globalState);
  const ui = new Ui(vscode, hub.client);
  const sessions = new Sessions(ui, hub);
  const attacher = new Attacher(ui, hub, sessions);
  const reports = vscode.window.createOutputChannel("GPU");
  const late = vscode.window.createOutputChannel("GPU: Late Output");
  const controller = new Controller(ui, hub, attacher, context.workspaceState, late);
  const terminals = new Terminals(ui, hub, sessions, attacher);
  const fail = (error: unknown) => void reportFailure(vscode, error, context.asAbsolutePath("dist"));
  const all = commands({
    extension: context.extension.id,
    ui,
    hub,
    sessions,
    attacher,
    controller,
    terminals,
    reports,
  });
  const view = vscode.window.createTreeView("gpuext.sessions", {
    treeDataProvider: new SessionTree(vscode, hub.store),
  });
  const provideTerminalProfile = async () =>
    new vscode.TerminalProfile(await terminals.options(await sessions.one(() => false)));
  // Sessions that are asleep have no hub, so looking at the view starts one.
  const lookIfShown = () => view.visible && sessions.all().catch(fail);

  context.subscriptions.push(
    ...Object.entries(all).map(([name, run]) =>
      vscode.commands.registerCommand(`gpuext.${name}`, (node?: object) => run(node).catch(fail)),
    ),
    vscode.window.registerTerminalProfileProvider("gpuext.box", { provideTerminalProfile }),
    view.onDidChangeVisibility(lookIfShown),
    showStatus(vscode, hub.store),
    { dispose: announceNews(vscode, hub.store) },
    ...[view, controller, reports, late, hub.store],
  );
  hub.store.start();
  void lookIfShown();
}
