import { newsText } from "@jupyter-gpuext/hub-client";
import type { HubEvent, HubStore } from "@jupyter-gpuext/hub-client";
import { plain } from "./ui.js";
import type { Api } from "./ui.js";

type Show = "showInformationMessage" | "showWarningMessage" | "showErrorMessage";

/** How each kind is shown, and its button with that button's command. */
const NEWS: Record<NonNullable<HubEvent["news"]>, [Show, string, string]> = {
  sleepy: ["showInformationMessage", "Keep Awake", "gpuext.wake"],
  finished: ["showInformationMessage", "Show Logs", "gpuext.logs"],
  preempted: ["showWarningMessage", "Show Logs", "gpuext.logs"],
  unguarded: ["showWarningMessage", "Show Logs", "gpuext.logs"],
  silent: ["showWarningMessage", "Show Logs", "gpuext.logs"],
  near_limit: ["showWarningMessage", "Change Limits", "gpuext.limits"],
  limit_reached: ["showWarningMessage", "Change Limits", "gpuext.limits"],
  release_failed: ["showErrorMessage", "Shut Down", "gpuext.down"],
  stray: ["showErrorMessage", "Shut Down", "gpuext.down"],
};

export function announceNews(vscode: Api, store: Pick<HubStore, "subscribe" | "session">): () => void {
  return store.subscribe((event) => {
    if (event?.type !== "news" || !event.news || !(event.news in NEWS)) return;
    const [show, label, command] = NEWS[event.news];
    const text = plain(newsText(event, store.session(event.session)));
    void vscode.window[show](text, label).then(
      (label) => label && vscode.commands.executeCommand(command, { session: event.session }),
    );
  });
}
