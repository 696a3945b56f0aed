import { newsText } from "@jupyter-gpuext/hub-client";
import type { HubEvent, HubStore, Session } from "@jupyter-gpuext/hub-client";
import { Notification } from "@jupyterlab/apputils";
import type { Actions } from "./actions";
import { announced, notify } from "./notify";

/** A notification for each piece of news. A session's next one of that kind takes its place. */
export function announceNews(store: HubStore, actions: Actions, showSessions: () => void): void {
  const shown = new Map<string, string>();
  const dismiss = (key: string) => shown.has(key) && Notification.dismiss(shown.get(key));

  function announce(kind: NonNullable<HubEvent["news"]>, text: string, session: Session | undefined): string {
    const show = { label: "Show", callback: showSessions };
    const button = (label: string, act: (session: Session) => unknown) =>
      session ? [{ label, callback: () => void act(session), displayType: "accent" as const }] : [];
    switch (kind) {
      case "sleepy":
        return notify(text, "info", button("Keep awake", actions.wake));
      case "near_limit":
      case "limit_reached":
        return notify(text, "warning", button("Change limits", actions.limits));
      case "release_failed":
      case "stray":
        return notify(text, "error", [...button("Shut down", actions.down), show]);
      default:
        return notify(text, kind === "finished" ? "info" : "warning", [show]);
    }
  }

  store.subscribe((event) => {
    if (event?.type === "state") dismiss(`${event.session} sleepy`);
    if (event?.type !== "news" || !event.news) return;
    const { news, session } = event;
    announced.add(event.text ?? "");
    void store.refresh().then(() => {
      dismiss(`${session} ${news}`);
      shown.set(`${session} ${news}`, announce(news, newsText(event, store.session(session)), store.session(session)));
    });
  });
}
