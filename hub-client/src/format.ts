import type { Checkpoint, HubEvent, Offer, Session } from "./types.js";

export function usd(amount: number): string {
  return amount > 0 && amount < 0.005 ? "<$0.01" : `$${amount.toFixed(2)}`;
}

export function hourly(price: number): string {
  return price ? `$${price.toFixed(3).replace(/0$/, "")}/h` : "free";
}

/** As GPUs and RAM are sold: a 40 GB card has 40 × 2³⁰ bytes. */
export function memory(count: number): string {
  return `${(count / 2 ** 30).toFixed(count < 10 * 2 ** 30 ? 1 : 0)} GB`;
}

export function duration(seconds: number): string {
  const whole = Math.max(0, Math.round(seconds));
  const hours = Math.floor(whole / 3600);
  const minutes = Math.floor(whole / 60) % 60;
  const parts = hours
    ? [`${hours}h`, minutes && `${minutes}m`]
    : [minutes && `${minutes}m`, whole % 60 && `${whole % 60}s`];
  return parts.filter(Boolean).join(" ") || "0s";
}

export function ago(timestamp: string, nowMs: number): string {
  const seconds = (nowMs - Date.parse(timestamp)) / 1000;
  if (seconds >= 2 * 86400) return `${Math.floor(seconds / 86400)} days ago`;
  return seconds < 60 ? "just now" : `${duration(seconds - (seconds % 60))} ago`;
}

/** The time of day, after the date unless that is today's. */
export function clockTime(timestamp: string, nowMs: number): string {
  const time = new Date(timestamp);
  const isToday = time.toDateString() === new Date(nowMs).toDateString();
  const day = isToday ? {} : ({ month: "short", day: "numeric" } as const);
  return time.toLocaleString(undefined, { ...day, hour: "numeric", minute: "2-digit", second: "2-digit" });
}

/** The cell that it was made after, by its number and first line. One that no cell led to is named by its variables. */
export function checkpointTitle({ cell_count, cell_line, loop, variables }: Checkpoint): string {
  if (loop) return `In a cell, at ${loop}`;
  if (cell_line) return cell_count === null ? cell_line : `[${cell_count}] ${cell_line}`;
  return variables.slice(0, 20).join(", ") || "No variables";
}

export function checkpointDetail({ created, variables, bytes: size, safe }: Checkpoint, nowMs: number): string {
  const parts = [clockTime(created, nowMs), counted(variables.length, "variable"), bytes(size)];
  return [...parts, ...(safe ? [] : ["not home yet"])].join(" · ");
}

const LIMIT_NAMES: Record<string, string> = {
  budget: "budget",
  "max-time": "time limit",
  "max-price": "price limit",
  provider: "provider",
  idle: "idle time",
  away: "time without the laptop",
};

/** The hub names a limit by its flag, which an editor has a field for. A command in backticks stays as it is. */
export function inPlainWords(text: string): string {
  const named = (part: string) =>
    part.replace(/(?<![\w-])--([a-z-]+)/g, (flag, name: string) =>
      Object.hasOwn(LIMIT_NAMES, name) ? LIMIT_NAMES[name]! : flag,
    );
  return text
    .split("`")
    .map((part, index) => (index % 2 ? part : named(part)))
    .join("`");
}

export function bytes(count: number): string {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const step = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  const value = count / 1000 ** step;
  return `${value.toFixed(step && value < 10 ? 1 : 0)} ${units[step]}`;
}

export function counted(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function gpuName(offer: Offer): string {
  const size = offer.gpu_memory_gb ? ` ${offer.gpu_memory_gb} GB` : "";
  return `${offer.gpu_count > 1 ? `${offer.gpu_count}× ` : ""}${offer.gpu}${size}`;
}

export function machine(session: Session): string {
  if (session.offer) return gpuName(session.offer);
  return session.target === "local" ? "Local box" : session.target;
}

/** Null where a wake costs nothing new. */
export function wakePrice(session: Session): string | null {
  if (session.box_id || !session.rents) return null;
  const cap = session.wakes_at_most === null ? "with no cap on the price" : `at up to ${hourly(session.wakes_at_most)}`;
  return `This rents the best offer for ${machine(session)}, ${cap}.`;
}

/** With the disks of stopped boxes. */
export function totalPerHour(sessions: readonly Session[]): number {
  const prices = sessions.flatMap((session) => [session, ...(session.stopped ?? [])]);
  return prices.reduce((sum, one) => sum + one.price_per_hour, 0);
}

/** The text of a `news` event. It names no verb that an editor has a button for. */
export function newsText({ news, text }: HubEvent, session: Session | undefined): string {
  if (!session) return text ?? "";
  if (news === "near_limit" || news === "limit_reached") {
    return `${session.name}: ${inPlainWords(text ?? "").replace(/ Raise it with `set --[a-z-]+`\./, "")}`;
  }
  if (news !== "sleepy") return `${session.name}: ${text}`;
  const when = session.sleeps_in_seconds ? `in ${duration(session.sleeps_in_seconds)}` : "soon";
  const risks = session.at_risk.length ? ` At risk: ${session.at_risk.join("; ")}.` : "";
  return `${session.name} is idle, and sleeps ${when}.${risks}`;
}

/** What a cluster charges for a job or a pod is not known to us. */
export function boxPrice({ provider, price_per_hour }: Session): string {
  return ["slurm", "k8s"].includes(provider) ? "cluster's rate" : hourly(price_per_hour);
}
