import { failureOf, HubError } from "./errors.js";
import type { Actions, Checkpoint, CostReport, HubEvent, LogLine, OfferList, Outcome } from "./types.js";
import type { Provider, Schemas, Session } from "./types.js";

/** Sends a request to a path under the API's root, with whatever authenticates it. */
export type Send = (path: string, init: RequestInit) => Promise<Response>;

export const API_VERSION = 1;

export interface Following {
  /** Gets the action's progress, notices and questions. */
  onEvent?: (event: HubEvent) => void;
  /** Aborting cancels a wake, a sleep, a checkpoint or a detach. Any other action goes on to its end. */
  signal?: AbortSignal;
}

const WENT_AWAY = {
  code: "hub_unreachable",
  message: "The hub stopped in the middle of this. Look at the session, then try again.",
};

/** One method for each route of the hub's REST API. */
export class HubClient {
  constructor(private readonly send: Send) {}

  sessions(all = false): Promise<Session[]> {
    return this.json(`/sessions${all ? "?all=1" : ""}`);
  }

  /** Also one that has ended. `path` lies under the root of the Jupyter server that this client talks to. */
  async sessionOfNotebook(path: string, kernel = ""): Promise<Session | undefined> {
    return (await this.json<Session[]>(`/sessions?${new URLSearchParams({ all: "1", notebook: path, kernel })}`))[0];
  }

  /** `key` is the notebook's full path now. `notebook` is its path under a Jupyter server's root. */
  notebookMoved(session: string, place: { key: string } | { notebook: string }): Promise<Session> {
    return this.json(`/sessions/${encodeURIComponent(session)}/notebook?${new URLSearchParams(place)}`, {});
  }

  /** The runs that have changed since that version. Those that are settled come without their outputs. */
  output(session: string, since: number): Promise<Schemas["SessionOutput"]> {
    return this.json(`/sessions/${encodeURIComponent(session)}/output?unsettled=1&since=${since}`);
  }

  async seen(session: string, request: Schemas["SeenRequest"]): Promise<void> {
    await this.json(`/sessions/${encodeURIComponent(session)}/seen`, request);
  }

  checkpoints(session: string): Promise<Checkpoint[]> {
    return this.json(`/sessions/${encodeURIComponent(session)}/checkpoints`);
  }

  logs(session: string): Promise<LogLine[]> {
    return this.json(`/sessions/${encodeURIComponent(session)}/logs`);
  }

  cost(last: string): Promise<CostReport> {
    return this.json(`/cost?last=${encodeURIComponent(last)}`);
  }

  offers(request: Partial<Schemas["OffersRequest"]>): Promise<OfferList> {
    return this.json("/offers", request);
  }

  providers(): Promise<Provider[]> {
    return this.json("/providers", {});
  }

  login(provider: string, request: Partial<Schemas["LoginRequest"]>, following: Following = {}): Promise<Outcome> {
    return this.follow(`/providers/${encodeURIComponent(provider)}/login`, request, following);
  }

  attach(request: Partial<Schemas["AttachRequest"]>, following: Following = {}): Promise<Outcome> {
    return this.follow("/sessions", request, following);
  }

  act<Verb extends keyof Actions>(
    session: string,
    verb: Verb,
    request: Partial<Actions[Verb]> = {},
    following: Following = {},
  ): Promise<Outcome> {
    return this.follow(`/sessions/${encodeURIComponent(session)}/${verb}`, request, following);
  }

  /** `yes` confirms, and null declines to answer. */
  async answer(prompt: string, value: string | null): Promise<void> {
    await this.json(`/prompts/${encodeURIComponent(prompt)}`, { value });
  }

  private async json<T>(path: string, body?: object): Promise<T> {
    return (await (await this.request(path, body)).json()) as T;
  }

  private async follow(path: string, body: object, { onEvent, signal }: Following): Promise<Outcome> {
    const response = await this.request(path, body, { signal, headers: { Accept: "application/x-ndjson" } });
    for await (const line of lines(response, signal)) {
      const event = JSON.parse(line) as HubEvent;
      if (event.error) throw failureOf(event.error);
      if (event.outcome) return event.outcome;
      onEvent?.(event);
    }
    throw new HubError(WENT_AWAY);
  }

  private async request(path: string, body?: object, init: RequestInit = {}): Promise<Response> {
    const response = await this.send(path, body ? { ...init, method: "POST", body: JSON.stringify(body) } : init);
    if (response.ok) return response;
    const info = (await response.json().catch(() => ({}))) as Partial<Schemas["ErrorInfo"]>;
    throw new HubError({ ...info, message: info.message || `The server answered ${response.status}.` });
  }
}

export async function* lines(response: Response, signal?: AbortSignal): AsyncGenerator<string> {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const { done, value } = await reader.read().catch((error: unknown) => {
      throw signal?.aborted ? error : new HubError(WENT_AWAY);
    });
    if (done) return;
    const parts = (rest + value).split("\n");
    rest = parts.pop() ?? "";
    yield* parts.filter(Boolean);
  }
}
