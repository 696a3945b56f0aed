import { inPlainWords } from "./format.js";
import type { Checkpoint, Session } from "./types.js";

/** The state in a word or two. */
export function stateText({ state, limit_reached }: Session): string {
  return limit_reached ? "at its limit" : state;
}

/** What the next cell does in a session with no box. Null while it has one, or is getting one. */
export function restingText({ state, limit_reached }: Session): string | null {
  if (state === "ended") return "It has been shut down.";
  if (state !== "asleep" && state !== "failed") return null;
  return limit_reached
    ? `${inPlainWords(limit_reached)} No cell runs until that is raised.`
    : "No box. The next cell gets one.";
}

/** What Resume would bring back. `isInUse` says that the notebook's kernel has the session's present variables. */
export function resumable({ checkpoint, earlier }: Session, isInUse: boolean): Checkpoint | null {
  return [isInUse ? null : checkpoint, earlier].find((one) => one?.variables.length) ?? null;
}

/** The file that a conflict copy lies beside. */
export function originalOf(copy: string): string {
  return copy.replace(/\.conflict-[^./]+(?=(\.[^/]*)?$)/, "");
}
