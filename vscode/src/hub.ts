import { HubClient, HubStore, lines } from "@jupyter-gpuext/hub-client";
import type { HubEvent, OpenEvents, Session } from "@jupyter-gpuext/hub-client";
import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import type { Memento } from "vscode";
import type { Program } from "./program.js";

export interface Address {
  pid: number;
  port: number;
  token: string;
}

const LOOK_MS = 2000;

export function variables(names: readonly string[]): Record<string, string> {
  return Object.fromEntries(names.flatMap((name) => (process.env[name] ? [[name, process.env[name]]] : [])));
}

/** The way to the hub. It follows one that is running, and starts one only once the user has asked for something. */
export class Hub {
  readonly client = new HubClient((path, init) => this.send(path, init));
  readonly store = new HubStore(this.client, (on) => this.openEvents(on));
  private program?: Program;
  private starting?: Promise<Program>;
  /** A killed hub leaves its file behind, so keys go only to the one that `gpuext` has vouched for. */
  private vouched?: number;

  constructor(
    private readonly startProgram: () => Promise<Program>,
    private readonly memory: Memento,
  ) {}

  /** With `afresh`, the packages are looked at anew. */
  async start(afresh = false): Promise<Program> {
    const address = this.address();
    if (this.program && address && address.pid === this.vouched && !afresh) return this.program;
    return (this.starting ??= this.startProgram()
      .then((program) => {
        this.program = program;
        this.vouched = this.address()?.pid;
        void this.memory.update("hubFile", program.hub_file);
        return program;
      })
      .finally(() => (this.starting = undefined)));
  }

  /** Of a notebook or a folder, by its real path. It may have ended. */
  async sessionOfKey(key: string): Promise<Session | undefined> {
    const ofKey = new HubClient((path, init) => this.send(`${path}&${new URLSearchParams({ key })}`, init));
    return (await ofKey.sessions(true))[0];
  }

  async endpoint(path: string, scheme = "http"): Promise<{ url: string; headers: Record<string, string> }> {
    const address = this.address() ?? (await this.start().then(() => this.address()));
    if (!address) throw new Error("The hub did not start. Run `gpuext doctor` in a terminal.");
    const url = `${scheme}://127.0.0.1:${address.port}/gpuext/api${path}`;
    return { url, headers: { Authorization: `token ${address.token}` } };
  }

  private address(): Address | undefined {
    const home = process.env.GPUEXT_HOME?.replace(/^~/, homedir());
    const file = this.program?.hub_file ?? (home ? join(home, "hub.json") : this.memory.get<string>("hubFile", ""));
    try {
      const address = JSON.parse(readFileSync(file, "utf8")) as Address;
      process.kill(address.pid, 0);
      return address;
    } catch {
      return undefined;
    }
  }

  private async send(path: string, init: RequestInit): Promise<Response> {
    if (path === "/sessions" && !init.body && !this.program && !this.address()) return Response.json([]);
    if (typeof init.body === "string") {
      const { provider_variables, context } = await this.start();
      const provider_environ = { HOME: homedir(), ...variables(provider_variables) };
      const body = { ...(JSON.parse(init.body) as object), provider_environ, environ: context.environ };
      init = { ...init, body: JSON.stringify(body) };
    }
    const { url, headers } = await this.endpoint(path);
    return fetch(url, { ...init, headers: { ...(init.headers as Record<string, string>), ...headers } });
  }

  private openEvents(on: Parameters<OpenEvents>[0]): () => void {
    const closing = new AbortController();
    const follow = async () => {
      while (!this.address() && !closing.signal.aborted) {
        await new Promise((resolve) => setTimeout(resolve, this.program || this.starting ? 100 : LOOK_MS));
        if (this.program) return;
      }
      closing.signal.throwIfAborted();
      const response = await this.send("/events", { signal: closing.signal });
      if (!response.ok) return;
      on.open();
      for await (const line of lines(response)) {
        if (line.startsWith("data: ")) on.event(JSON.parse(line.slice("data: ".length)) as HubEvent);
      }
    };
    void follow()
      .catch(() => undefined)
      .then(() => on.end());
    return () => closing.abort();
  }
}
