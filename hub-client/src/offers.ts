import { Declined } from "./errors.js";
import type { Offer, Outcome, Schemas } from "./types.js";

export interface OfferFilter {
  gpu: string;
  count: number;
  spot: boolean;
  provider: string;
  maxPrice: string;
}

export const ANY_OFFER: OfferFilter = { gpu: "", count: 1, spot: false, provider: "", maxPrice: "" };

/** What can go wrong with the laptop away: a mark for a list, and what it means. */
export function cautions(offer: Offer): { mark: string; meaning: string }[] {
  const all = [
    offer.guarded === false && {
      mark: "unguarded",
      meaning: "It cannot end itself, so it is billed while the laptop is away.",
    },
    offer.keeps_work === false && {
      mark: "keeps no work",
      meaning: "If the laptop stays away for a day, it is destroyed with any work that is not home.",
    },
  ];
  return all.filter((one) => one !== false);
}

/** Each is least for the best offer. One that does not say comes last. */
const ORDERS = {
  price: (offer: Offer) => offer.price_per_hour * offer.handicap,
  value: (offer: Offer) => -(offer.tflops_per_dollar ?? 0) / offer.handicap,
  speed: (offer: Offer) => -(offer.tflops ?? 0),
  memory: (offer: Offer) => -(offer.gpu_memory_gb ?? 0),
  reliability: (offer: Offer) => -(offer.reliability ?? 0),
};
export type OfferOrder = keyof typeof ORDERS;

/** The hub matches the GPU's name, as only it knows the spellings. */
export function offersRequest(filter: OfferFilter): Partial<Schemas["OffersRequest"]> {
  const options: Record<string, string> = { spot: String(filter.spot) };
  if (filter.provider) options.provider = filter.provider;
  if (filter.maxPrice.trim()) options.max_price = filter.maxPrice.trim();
  const gpu = filter.gpu.trim() || "any";
  return { gpu: gpu.includes(":") ? gpu : `${gpu}:${filter.count}`, options };
}

/**
 * Applies the filter once more, so that the list follows it before the hub has answered.
 * A box of the user's that is up comes first, in every order.
 */
export function arrange(offers: readonly Offer[], filter: OfferFilter, order: OfferOrder): Offer[] {
  const cap = Number(filter.maxPrice.trim() || NaN);
  const key = ORDERS[order];
  const passes = (offer: Offer) =>
    (filter.spot || !offer.spot) &&
    (!filter.provider || offer.provider === filter.provider) &&
    (offer.gpu_count === filter.count || filter.gpu.includes(":")) &&
    !(offer.price_per_hour > cap);
  const forRent = offers.filter((offer) => !offer.session && passes(offer));
  forRent.sort((a, b) => key(a) - key(b) || a.price_per_hour - b.price_per_hour);
  return [...offers.filter((offer) => offer.session), ...forRent];
}

export function offerAge(offer: Offer): string {
  const hours = Math.floor((offer.age_seconds ?? 0) / 3600);
  if (offer.session) return `up for ${offer.session}, at no further cost`;
  return offer.live ? "live" : `catalog${hours ? `, ${hours}h old` : ""}`;
}

/** What follows `attach` to rent this very offer. */
export function attachWords(offer: Offer, filter: OfferFilter): string[] {
  const cap = filter.maxPrice.trim();
  return ["--offer", offer.id, ...(cap ? ["--max-price", cap] : [])];
}

/** The button that agrees to a dry run's plan. Null if it keeps the box that is up, so that there is nothing to agree to. */
export function consentLabel({ offers }: Outcome): "Rent" | "Share" | null {
  return !offers?.[0] ? null : offers[0].session ? "Share" : "Rent";
}

const PLAN_HOLDS_MS = 60_000;

/**
 * Returns a check to await before each attempt to rent. It throws unless the user agrees to the dry run's first offer.
 * A dialog may stay open for hours, so an old plan is made again, and shown again if its offer has changed.
 */
export function priceConsent(
  dryRun: () => Promise<Outcome>,
  agrees: (plan: Outcome) => Promise<unknown>,
): () => Promise<void> {
  let agreed = "";
  let plannedAtMs = 0;
  return async () => {
    while (!agreed || Date.now() - plannedAtMs >= PLAN_HOLDS_MS) {
      const plan = await dryRun();
      plannedAtMs = Date.now();
      const offer = `${plan.offers?.[0]?.id} ${plan.offers?.[0]?.price_per_hour}`;
      if (offer !== agreed && !(await agrees(plan))) throw new Declined();
      agreed = offer;
    }
  };
}
