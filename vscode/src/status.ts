import {
  counted,
  duration,
  hourly,
  machine,
  secondsToSleep,
  stateText,
  totalPerHour,
  usd,
} from "@jupyter-gpuext/hub-client";
import type { HubState, HubStore, Session } from "@jupyter-gpuext/hub-client";
import type { Disposable } from "vscode";
import type { Api } from "./ui.js";

/** The hub's state is the kernel's, which is free while a script runs beside it. */
export function doing(session: Session): string {
  return session.state === "ready" && session.running?.length ? "busy" : stateText(session);
}

export function statusText(state: HubState, nowMs: number): string | null {
  const sessions = state.sessions ?? [];
  const [first] = sessions;
  if (!first) return null;
  const total = totalPerHour(sessions);
  const spent = usd(sessions.reduce((sum, one) => sum + one.cost, 0));
  if (sessions.length > 1) return `${counted(sessions.length, "GPU session")} · ${hourly(total)} · ${spent}`;
  // What was started in a terminal keeps the box only while it works.
  const left = first.running?.some(({ kind }) => kind !== "terminal") ? null : secondsToSleep(first, state, nowMs);
  const now = left === null ? doing(first) : `sleeps in ${duration(left > 120 ? left - (left % 60) : left)}`;
  return [machine(first), (first.box_id || total) && hourly(total), spent, now].filter(Boolean).join(" · ");
}

export function showStatus(vscode: Api, store: HubStore): Disposable {
  const item = vscode.window.createStatusBarItem("gpuext.status", vscode.StatusBarAlignment.Left, 10);
  Object.assign(item, { name: "GPU Sessions", command: "gpuext.sessions.focus" });

  function draw(): void {
    const text = statusText(store.state, Date.now());
    if (!text) return item.hide();
    const trouble = store.state.error ?? store.state.sessions?.find((one) => one.problem)?.problem;
    item.text = `$(${trouble ? "warning" : "circuit-board"}) ${text}`;
    item.tooltip = trouble ?? "The GPU, its price, the cost so far, and when it sleeps";
    item.backgroundColor = trouble ? new vscode.ThemeColor("statusBarItem.warningBackground") : undefined;
    item.show();
  }

  const timer = setInterval(draw, 1000);
  const unsubscribe = store.subscribe(draw);
  return vscode.Disposable.from(item, { dispose: () => clearInterval(timer) }, { dispose: unsubscribe });
}
