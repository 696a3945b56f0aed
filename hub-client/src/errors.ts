import { inPlainWords } from "./format.js";
import type { Hint, Schemas, Step } from "./types.js";

/** A failure of the hub or of `%gpu`. Its `message` is the whole text, as a terminal shows it. */
export class HubError extends Error {
  readonly code: string;
  readonly hint: Hint | null;
  /** The message without the hint's text, to go above the hint's buttons. */
  readonly reason: string;

  constructor({ code, message, hint }: Pick<Schemas["ErrorInfo"], "message"> & Partial<Schemas["ErrorInfo"]>) {
    super(hint?.text ? `${message} ${hint.text}` : message);
    this.code = code ?? "failed";
    this.hint = hint ?? null;
    this.reason = message;
  }
}

/** An answer of No, after which the hub offers no step, is no failure. */
export function failureOf(info: Schemas["ErrorInfo"]): Error {
  return info.code === "needs_consent" && !info.hint?.steps.length ? new Declined(info.message) : new HubError(info);
}

/** For a form, which comes back with the error and so is itself the way to try again. */
export function withoutMereRetry(error: unknown): unknown {
  const isMereRetry = error instanceof HubError && error.hint?.steps.every(({ verb, flag }) => !verb && !flag);
  return isMereRetry ? new HubError({ code: error.code, message: error.message }) : error;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** How an editor follows a hint. */
export interface HintHandlers {
  /** Shows a button for each label, and returns the one that was pressed. It throws if none was. */
  choose(text: string, labels: string[]): Promise<string>;
  /** The verbs that this editor can run here. Each throws unless the failed attempt is to be made again. */
  verbs: Partial<Record<string, (step: Step) => Promise<unknown>>>;
}

/** Runs `attempt`. After a failure, it offers the steps of its hint, takes the chosen one, and runs it again. */
export async function followingHints<T>(attempt: (flags: string[]) => Promise<T>, editor: HintHandlers): Promise<T> {
  const flags: string[] = [];
  for (;;) {
    try {
      return await attempt([...flags]);
    } catch (error) {
      if (!(error instanceof HubError)) throw error;
      const steps = error.hint?.steps.filter(({ verb }) => !verb || editor.verbs[verb]) ?? [];
      if (!steps.length) throw error;
      const labels = steps.map(({ label }) => label);
      const step = steps[labels.indexOf(await editor.choose(inPlainWords(error.reason), labels))]!;
      if (step.verb) await editor.verbs[step.verb]?.(step);
      // `yes` would agree to questions that the user has not seen. Without it, they are asked again.
      else if (step.flag && step.flag !== "yes") flags.push(step.flag);
    }
  }
}

/** The user has said no, or cancelled. There is nothing to report. */
export class Declined extends Error {}

/** As fields of a request. */
export function flagFields(flags: readonly string[]): Record<string, true> {
  return Object.fromEntries(flags.map((flag) => [flag, true]));
}
