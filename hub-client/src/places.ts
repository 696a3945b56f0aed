import type { Provider } from "./types.js";

/** Machines that the user has access to already, by the scheme of their target. */
export const PLACES = {
  ssh: { name: "an SSH host", asks: "Host, user@host:port, or an alias" },
  slurm: { name: "a Slurm cluster", asks: "Login host or alias, then /partition if not the default one" },
  k8s: { name: "Kubernetes", asks: "context/namespace, or nothing for those of your kubeconfig" },
} as const;

export type Place = keyof typeof PLACES;
export type AskText = (title: string, prompt: string) => PromiseLike<string | null | undefined>;

export interface PlaceChoice {
  target: string;
  gpus?: string;
}

export function isPlace(name: string | undefined): name is Place {
  return !!name && Object.hasOwn(PLACES, name);
}

export const GPUS_ASKED = "GPUs, such as 2 or a100:2, or nothing for your usual";

/** The address may be typed with its scheme, or as `ssh host`. */
export function placeChoice(place: Place, address: string, gpus: string): PlaceChoice {
  const target = `${place}://${address.trim().replace(new RegExp(`^(${place}://|ssh\\s+)`, "i"), "")}`;
  return { target, ...(gpus.trim() ? { gpus: gpus.trim() } : {}) };
}

/** Null if the user backs out. */
export async function askPlace(place: Place, ask: AskText): Promise<PlaceChoice | null> {
  const title = `Attach to ${PLACES[place].name}`;
  const typed = (await ask(title, PLACES[place].asks))?.trim();
  if (typed === undefined || (!typed && place !== "k8s")) return null;
  const gpus = place === "ssh" ? "" : await ask(title, GPUS_ASKED);
  return typeof gpus === "string" ? placeChoice(place, typed, gpus) : null;
}

/** What to tell the user in place of asking for a key, for a provider that takes none. */
export function setUpWithoutKey({ capabilities }: Provider): string {
  return capabilities?.how_to_set_up ?? "";
}
