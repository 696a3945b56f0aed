import { Declined } from "@jupyter-gpuext/hub-client";
import type { HintHandlers, Outcome, Session, Step } from "@jupyter-gpuext/hub-client";
import type { Services } from "./context";
import { choose } from "./dialogs";
import { notify, warn } from "./notify";

/** How an error's hint is shown under `title`, and followed. */
export function hintHandlers(services: Services, title: string, session?: Session): HintHandlers {
  return { choose: (text, labels) => choose(title, text, labels), verbs: verbsFor(services, session) };
}

/** Shows how an action has ended, with its next steps as buttons. */
export function tell(
  services: Services,
  { message, summary, notes = [], warnings = [], steps = [], session }: Outcome,
): void {
  const verbs = verbsFor(services, session ?? undefined);
  const buttons = steps.flatMap((step) => {
    const take = verbs[step.verb ?? ""];
    return take ? [{ label: step.label, callback: () => void take(step).catch(() => undefined) }] : [];
  });
  for (const text of new Set(warnings)) warn(text);
  for (const note of notes) if (!warnings.includes(note)) notify(note, "info");
  notify(summary || message, session?.unreleased?.length ? "error" : "success", buttons);
}

/** Each has reported its own failure when it throws. */
export function verbsFor(
  { actions, moves, notebooks, store, show }: Services,
  session?: Session,
): HintHandlers["verbs"] {
  const thenAgain = (act: (step: Step) => Promise<boolean>) => async (step: Step) => {
    if (!(await act(step))) throw new Declined();
  };
  const instead = (act: (step: Step) => unknown) => (step: Step) => {
    void act(step);
    return Promise.reject(new Declined());
  };
  const panel = session && notebooks.panelOf(session);
  return {
    login: thenAgain(async ({ argument }) => {
      const provider = (await store.client.providers()).find(({ name }) => name === argument);
      return !!provider && actions.addKey(provider);
    }),
    offers: instead(() => show("Offers")),
    status: instead(() => show("Sessions")),
    attach: panel && instead(({ flag }) => (flag === "resume" ? moves.resume(panel) : show("Offers"))),
    wake: session && thenAgain(() => actions.wake(session)),
    set: session && thenAgain(() => actions.limits(session)),
    sleep: session && thenAgain(() => actions.sleep(session)),
    down: session && instead(() => actions.down(session)),
    restore: session && instead(({ argument }) => actions.undo(session, argument!)),
  };
}
