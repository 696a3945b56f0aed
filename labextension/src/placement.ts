import { resumable } from "@jupyter-gpuext/hub-client";
import type { Checkpoint, Session } from "@jupyter-gpuext/hub-client";

const DISMISSED = "dismissed";

/** What a kernel says of its next cell. */
export interface KernelsWord {
  /** The id of its session, or `DISMISSED`. Null is the laptop. */
  session: string | null;
  /** It has been restarted, and has yet to join that session. */
  isNew: boolean;
}

export interface Placement {
  /** Where the next cell runs. `nowhere` is a cell that fails, to say that its session has ended or was taken over. */
  where: "box" | "laptop" | "nowhere" | "unknown";
  /** The notebook's, also if its cells do not run there. */
  session?: Session;
  /** Whether the next cell has the session's present variables. */
  isInUse: boolean;
}

export interface Evidence {
  kernel: string | undefined;
  /** What the kernel has said, if it has. */
  said: KernelsWord | undefined;
  /** The hub's sessions, and the one that it has for this notebook, which may have ended. */
  sessions: readonly Session[];
  own: Session | undefined;
}

/** The kernel's word counts, as the hub cannot tell one that was restarted from one whose session sleeps. */
export function placementOf({ kernel, said, sessions, own }: Evidence): Placement {
  const going = sessions.filter(({ state }) => state !== "ended");
  const attached = going.find((one) => one.attached && one.kernel === kernel);
  const named = going.find(({ id }) => id === said?.session);
  const session = named ?? attached ?? sessions.find(({ id }) => id === own?.id) ?? own;
  const at = (where: Placement["where"], isInUse = false) => ({ where, session, isInUse });
  if (!said) return attached ? at("box", true) : at(kernel && going.includes(session!) ? "unknown" : "laptop");
  if (said.isNew) return at(named ? "box" : "laptop");
  if (!said.session || (session?.is_detached && said.session !== DISMISSED)) return at("laptop");
  return named && named.kernel === kernel ? at("box", true) : at("nowhere");
}

/** Null where Resume would do nothing. Without variables it is still the way back to a box, or to a running cell. */
export function resumeOffer({ where, session, isInUse }: Placement): { saved: Checkpoint | null } | null {
  if (!session || where === "unknown") return null;
  const saved = resumable(session, isInUse);
  const leadsBack = !isInUse && !!session.box_id && (where !== "box" || session.state === "busy");
  return saved || leadsBack ? { saved } : null;
}
