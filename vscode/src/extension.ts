import { join } from "node:path";
import * as vscode from "vscode";
import { Attacher } from "./attach.js";
import { commands } from "./commands.js";
import { Controller } from "./controller.js";
import { reportFailure } from "./failures.js";
import { Files } from "./files.js";
import { Hub } from "./hub.js";
import { announceNews } from "./news.js";
import { execute, startProgram } from "./program.js";
import { Scripts } from "./scripts.js";
import { Sessions } from "./sessions.js";
import { showStatus } from "./status.js";
import { Terminals } from "./terminals.js";
import { Ties } from "./ties.js";
import { SessionTree } from "./tree.js";
import type { Subject } from "./tree.js";
import { Ui } from "./ui.js";

export function activate(context: vscode.ExtensionContext): void {
  const hub = new Hub(() => startProgram(vscode, execute), context.globalState);
  const ui = new Ui(vscode, hub.client);
  const sessions = new Sessions(ui, hub);
  const ties = new Ties(hub, context.workspaceState);
  const attacher = new Attacher(ui, hub, sessions, ties);
  const reports = vscode.window.createOutputChannel("GPU");
  const late = vscode.window.createOutputChannel("GPU: Late Output");
  const controller = new Controller({ ui, hub, ties, late }, attacher, context.extension.id);
  const terminals = new Terminals(ui, hub, sessions, attacher);
  const scripts = new Scripts(ui, sessions, attacher, terminals, join(context.globalStorageUri.fsPath, "scripts"));
  const files = new Files(ui, sessions);
  const fail = (error: unknown, session?: string) =>
    void reportFailure(ui, error, context.asAbsolutePath("dist"), session);
  const all = commands({ ui, hub, ties, sessions, files, attacher, controller, terminals, scripts, reports });
  const view = vscode.window.createTreeView("gpuext.sessions", {
    treeDataProvider: new SessionTree(vscode, hub.store),
  });
  // Sessions that are asleep have no hub, so looking at the view starts one.
  const lookIfShown = () => view.visible && sessions.all().catch(fail);

  context.subscriptions.push(
    ...Object.entries(all).map(([name, run]) =>
      vscode.commands.registerCommand(`gpuext.${name}`, (subject?: Subject) =>
        run(subject).catch((error) => fail(error, subject?.session)),
      ),
    ),
    terminals.offerProfile(fail),
    { dispose: hub.store.subscribe(scripts.showRunning) },
    view.onDidChangeVisibility(lookIfShown),
    showStatus(vscode, hub.store),
    { dispose: announceNews(vscode, hub.store) },
    ...[view, controller, reports, late, hub.store],
  );
  hub.store.start();
  void lookIfShown();
}
