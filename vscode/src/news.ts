import { newsText } from "@jupyter-gpuext/hub-client";
import type { HubEvent, HubStore, Step } from "@jupyter-gpuext/hub-client";
import { CHANGE_LIMITS, notify, step } from "./steps.js";
import type { Show } from "./steps.js";
import { plain } from "./ui.js";
import type { Api } from "./ui.js";

const LOGS = step("Show Logs", "logs");
const DOWN = step("Shut Down", "down");

/** How each kind is shown, and its button. */
const NEWS: Record<NonNullable<HubEvent["news"]>, [Show, Step]> = {
  sleepy: ["showInformationMessage", step("Keep Awake", "wake")],
  finished: ["showInformationMessage", LOGS],
  preempted: ["showWarningMessage", LOGS],
  unguarded: ["showWarningMessage", LOGS],
  silent: ["showWarningMessage", LOGS],
  near_limit: ["showWarningMessage", CHANGE_LIMITS],
  limit_reached: ["showWarningMessage", CHANGE_LIMITS],
  release_failed: ["showErrorMessage", DOWN],
  stray: ["showErrorMessage", DOWN],
};

export function announceNews(vscode: Api, store: Pick<HubStore, "subscribe" | "session">): () => void {
  return store.subscribe((event) => {
    if (event?.type !== "news" || !event.news || !(event.news in NEWS)) return;
    const [show, button] = NEWS[event.news];
    void notify(vscode, show, plain(newsText(event, store.session(event.session))), [button], event.session);
  });
}
