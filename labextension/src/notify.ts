import { inPlainWords } from "@jupyter-gpuext/hub-client";
import { Notification } from "@jupyterlab/apputils";
import { showError } from "./dialogs";

/** JupyterLab cuts a longer message short. */
const SHOWN_CHARACTERS = 140;

/** The hub's texts that have had a notification as news. The next command gets them too, as its warnings. */
export const announced = new Set<string>();

export function warn(text: string): void {
  if (!announced.delete(text)) notify(text, "warning");
}

export function notify(text: string, type: Notification.TypeOptions, actions: Notification.IAction[] = []): string {
  const more = { label: "Read all", callback: () => void showError("GPU session", text) };
  return Notification.emit(inPlainWords(text).replaceAll("`", ""), type, {
    actions: text.length > SHOWN_CHARACTERS ? [...actions, more] : actions,
    autoClose: type !== "success" ? false : actions.length ? 15_000 : 5000,
  });
}
