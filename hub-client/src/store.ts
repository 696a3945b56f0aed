import type { HubClient } from "./client.js";
import { messageOf } from "./errors.js";
import type { HubEvent, Session, Usage } from "./types.js";

/** Opens the hub's event stream, and returns how to close it. */
export type OpenEvents = (on: { open(): void; event(event: HubEvent): void; end(): void }) => () => void;

export interface HubState {
  /** Null until the first answer. */
  sessions: readonly Session[] | null;
  /** When they were fetched, which a countdown starts from. */
  fetchedAtMs: number;
  error: string | null;
  /** By session: what it is doing, and its recent figures. */
  progress: Readonly<Record<string, string>>;
  usage: Readonly<Record<string, readonly Usage[]>>;
  /** The questions that wait for an answer. */
  prompts: readonly HubEvent[];
}

export const KEPT_SAMPLES = 120;
const SETTLE_MS = 100;
const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 10_000;

/** The hub's sessions, kept current by its events. A lost stream is opened again, and everything fetched anew. */
export class HubStore {
  state: HubState = { sessions: null, fetchedAtMs: 0, error: null, progress: {}, usage: {}, prompts: [] };
  private readonly listeners = new Set<(event?: HubEvent) => void>();
  private closeEvents?: () => void;
  private fetchTimer?: ReturnType<typeof setTimeout>;
  private retryTimer?: ReturnType<typeof setTimeout>;
  private refetchTimer?: ReturnType<typeof setTimeout>;
  private retryMs = FIRST_RETRY_MS;
  private fetches = 0;
  private newestShown = 0;
  private isDisposed = false;

  constructor(
    readonly client: HubClient,
    private readonly openEvents: OpenEvents,
  ) {}

  /** The listener is called after each change, with the event that caused it, if one did. */
  subscribe = (listener: (event?: HubEvent) => void): (() => void) => {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  };

  start(): void {
    void this.refresh();
    this.closeEvents = this.openEvents({
      open: () => {
        this.retryMs = FIRST_RETRY_MS; // only here, as a proxy may pass requests and never the stream
        this.set({ prompts: [], progress: {} }, undefined, true);
      },
      event: (event) => this.take(event),
      end: () => this.retryLater(),
    });
  }

  dispose(): void {
    this.isDisposed = true;
    clearTimeout(this.fetchTimer);
    clearTimeout(this.retryTimer);
    clearTimeout(this.refetchTimer);
    this.closeEvents?.();
  }

  session(id: string | null | undefined): Session | undefined {
    return this.state.sessions?.find((session) => session.id === id);
  }

  async refresh(): Promise<void> {
    const serial = ++this.fetches;
    const change = await this.client.sessions().then(
      (sessions) => ({ sessions, fetchedAtMs: Date.now(), error: null }),
      (error: unknown) => ({ error: messageOf(error) }),
    );
    if (serial < this.newestShown) return;
    this.newestShown = serial;
    clearTimeout(this.refetchTimer);
    if (change.error && !this.isDisposed) this.refetchTimer = setTimeout(() => void this.refresh(), LONGEST_RETRY_MS);
    this.set(change);
  }

  private take(event: HubEvent): void {
    const { progress, usage, prompts } = this.state;
    const id = event.session ?? "";
    if (event.type === "progress") {
      this.set({ progress: { ...progress, [id]: event.text ?? "" } }, event);
    } else if (event.type === "usage" && event.usage) {
      this.set({ usage: { ...usage, [id]: [...(usage[id] ?? []), event.usage].slice(-KEPT_SAMPLES) } }, event, true);
    } else if (event.type === "prompt" || event.type === "answered") {
      const others = prompts.filter((open) => open.prompt?.id !== event.prompt?.id);
      this.set({ prompts: event.type === "prompt" ? [...others, event] : others }, event);
    } else {
      const hasEnded = event.state === "asleep" || event.state === "ended";
      this.set(hasEnded ? { usage: { ...usage, [id]: [] }, progress: { ...progress, [id]: "" } } : {}, event, true);
    }
  }

  private set(change: Partial<HubState>, event?: HubEvent, isStale = false): void {
    if (this.isDisposed) return;
    this.state = { ...this.state, ...change };
    if (isStale) {
      this.fetchTimer ??= setTimeout(() => {
        this.fetchTimer = undefined;
        void this.refresh();
      }, SETTLE_MS);
    }
    for (const listener of [...this.listeners]) listener(event);
  }

  private retryLater(): void {
    if (this.isDisposed) return;
    this.retryTimer = setTimeout(() => this.start(), this.retryMs);
    this.retryMs = Math.min(2 * this.retryMs, LONGEST_RETRY_MS);
  }
}

export function secondsToSleep(session: Session, state: HubState, nowMs: number): number | null {
  const left = session.sleeps_in_seconds;
  return left === null ? null : Math.max(0, left - Math.max(0, nowMs - state.fetchedAtMs) / 1000);
}
