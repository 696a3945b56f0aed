import {
  checkpointDetail,
  checkpointTitle,
  Declined,
  duration,
  flagFields,
  followingHints,
  HubError,
  machine,
  restingText,
  resumable,
  setUpWithoutKey,
  usd,
  wakePrice,
} from "@jupyter-gpuext/hub-client";
import type { Actions, HintHandlers, Outcome, Session, Step } from "@jupyter-gpuext/hub-client";
import { fillIn } from "./form.js";
import { variables } from "./hub.js";
import type { Hub } from "./hub.js";
import { doing } from "./status.js";
import { RESUME, step, take, VERBS } from "./steps.js";
import { chosen } from "./ui.js";
import type { Ui } from "./ui.js";

function limitsOf(session: Session) {
  const time = (seconds?: number | null) => (seconds ? duration(seconds).replaceAll(" ", "") : "off");
  const limits = [
    ["idle", "Idle time", time(session.idle_seconds), "Sleep after this long with no work, such as 30m, or off"],
    [
      "away",
      "Time away",
      time(session.away_seconds),
      "End the box after this long without the laptop, such as 3d, or off",
    ],
    ["budget", "Budget", String(session.budget ?? "off"), "In USD, or off"],
    ["max_time", "Longest time", time(session.max_time_seconds), "On boxes in all, such as 8h, or off"],
    ["max_price", "Highest price", String(session.max_price ?? "off"), "In USD an hour, or off"],
  ] as const;
  return limits.map(([name, label, description, prompt]) => ({ name, label, description, prompt }));
}

/** The hub calls these off when their caller hangs up. */
const CANCELLABLE = ["wake", "sleep", "checkpoint"];

/** What the commands do to a session. */
export class Sessions {
  constructor(
    private readonly ui: Ui,
    private readonly hub: Pick<Hub, "client" | "store" | "start">,
  ) {}

  async all(): Promise<readonly Session[]> {
    await this.hub.start();
    await this.hub.store.refresh();
    const { sessions, error } = this.hub.store.state;
    if (error) throw new Error(error); // an old or empty list would hide a box, or the price of a wake
    return sessions ?? [];
  }

  /** It may have ended. */
  async byId(id: string): Promise<Session> {
    const isIt = (session: Session) => session.id === id;
    const session = (await this.all()).find(isIt) ?? (await this.hub.client.sessions(true)).find(isIt);
    if (!session) throw new Error("The hub no longer knows that session.");
    return session;
  }

  /** The one that `isMeant` picks out, or else the only one, or else the user's choice. */
  async one(isMeant: (session: Session) => boolean = () => false): Promise<Session> {
    const sessions = await this.all();
    if (!sessions.length) {
      const hint = { text: "Start one with GPU: Attach.", steps: [step("Attach", "attach")] };
      throw new HubError({ message: "There is no GPU session.", hint });
    }
    const items = sessions.map((session) => ({
      session,
      label: session.name,
      description: `${machine(session)} · ${doing(session)}`,
    }));
    const only = sessions.find(isMeant) ?? (sessions.length === 1 ? sessions[0] : undefined);
    return only ?? chosen(await this.ui.vscode.window.showQuickPick(items, { title: "Which session?" })).session;
  }

  sleep = (session: Session) => this.act(session, "sleep", "going to sleep");
  checkpoint = (session: Session) => this.act(session, "checkpoint", "saving the variables");
  sync = (session: Session) => this.act(session, "sync", "syncing");
  interrupt = (session: Session) => this.act(session, "interrupt", "interrupting");

  wake = async (session: Session): Promise<void> => {
    if (session.limit_reached) {
      await this.ui.agree(`${session.name} is at its limit`, restingText(session) ?? "", "Change Limits");
      await this.limits(session);
      return this.wake(await this.byId(session.id));
    }
    const price = wakePrice(session);
    if (price) await this.ui.agree(`Wake ${session.name}?`, price, "Rent");
    await this.act(session, "wake", "waking", { secrets: variables(session.secrets ?? []) });
  };

  restore = async (session: Session, checkpoint?: string): Promise<void> => {
    if (!checkpoint) {
      const items = (await this.hub.client.checkpoints(session.id)).map((one) => ({
        id: one.id,
        label: checkpointTitle(one),
        description: checkpointDetail(one, Date.now()),
        detail: one.variables.slice(0, 20).join(", "),
      }));
      if (!items.length) return this.ui.tell({ message: `${session.name} has no checkpoint yet.` });
      const options = { title: "Restore a checkpoint", matchOnDetail: true };
      checkpoint = chosen(await this.ui.vscode.window.showQuickPick(items, options)).id;
    }
    await this.act(session, "restore", "restoring", { checkpoint });
  };

  forward = (session: Session): Promise<void> =>
    fillIn(this.ui.vscode, async (ask) => {
      const typed = (await ask({ title: `Forward a port of ${session.name}`, prompt: "The box's port" })).trim();
      if (!/^\d{1,5}(:\d{1,5})?$/.test(typed)) throw new Error("That is no port. Write it like 6006, or 6006:16006.");
      const [port, local] = typed.split(":").map(Number);
      await this.act(session, "forward", "forwarding", { port, local });
    });

  removePort = async (session: Session, port?: string): Promise<void> => {
    const ports = (session.forwards ?? []).map(({ port }) => String(port));
    if (!ports.length) return this.ui.tell({ message: `No port of ${session.name} is forwarded.` });
    port ??= chosen(await this.ui.vscode.window.showQuickPick(ports, { title: "Stop forwarding a port" }));
    await this.act(session, "forward", "removing a port", { port: Number(port), remove: true });
  };

  limits = async (session: Session): Promise<void> => {
    const { vscode } = this.ui;
    const limit = chosen(await vscode.window.showQuickPick(limitsOf(session), { title: `Limits of ${session.name}` }));
    await fillIn(vscode, async (ask) => {
      const value = await ask({ title: limit.label, prompt: limit.prompt, value: limit.description });
      this.ui.tell(await this.send(session, "set", "setting", { options: { [limit.name]: value.trim() } }));
    });
  };

  down = async (session: Session): Promise<void> => {
    const detail = `Its variables are saved, its files come home, and its box is released. It has cost ${usd(session.cost)}.`;
    await this.ui.agree(`Shut down ${session.name}?`, detail, "Shut Down");
    this.tellOfEnd(await this.look(session, "down", "shutting down"));
  };

  /** One that will not end must not keep the others running. */
  downAll = async (): Promise<void> => {
    const sessions = await this.all();
    if (!sessions.length) return this.ui.tell({ message: "There is no GPU session." });
    const detail = `The work of each is saved first: ${sessions.map(({ name }) => name).join(", ")}.`;
    await this.ui.agree("Shut down every GPU session?", detail, "Shut Down All");
    const results = await Promise.allSettled(
      sessions.map(async (one) => this.tellOfEnd(await this.send(one, "down", "shutting down"))),
    );
    const failures = results.flatMap((one, index) =>
      one.status === "rejected" && !(one.reason instanceof Declined)
        ? [`${sessions[index]?.name}: ${(one.reason as Error).message}`]
        : [],
    );
    if (failures.length) throw new Error(failures.join(" "));
  };

  addKey = async (name?: string): Promise<void> => {
    const { window } = this.ui.vscode;
    const keyed = (await this.hub.client.providers()).filter((one) => !setUpWithoutKey(one));
    const items = keyed.map((one) => ({
      ...one,
      label: one.title,
      description: one.key_source ? "has a key" : "",
      detail: undefined,
    }));
    const provider =
      items.find((one) => one.name === name) ??
      chosen(await window.showQuickPick(items, { title: "Add a provider's key" }));
    const field = { title: `Key for ${provider.title}`, prompt: "Get one at", link: provider.key_page, password: true };
    await fillIn(this.ui.vscode, async (ask) => {
      const key = (await ask(field)).trim();
      if (!key) throw new Error("The key is empty.");
      const { client } = this.hub;
      this.ui.tell(
        await this.ui.follow("Checking the key", (following) => client.login(provider.name, { key }, following)),
      );
    });
  };

  /** How an error's hint is shown under `title`, and followed. */
  hintHandlers = (title: string, session?: Session): HintHandlers => ({
    // The last step is the default, and here that is the first button.
    choose: (text, labels) => this.ui.agree(title, text, ...[...labels].reverse()),
    verbs: {
      ...Object.fromEntries(VERBS.map((verb) => [verb, (next: Step) => this.takeInstead(next, session)])),
      login: ({ argument }) => this.addKey(argument ?? undefined),
      wake: session && (() => this.wake(session)),
      set: session && (() => this.limits(session)),
    },
  });

  async act<Verb extends keyof Actions>(
    session: Session,
    verb: Verb,
    doing: string,
    request: Partial<Actions[Verb]> = {},
  ): Promise<void> {
    this.ui.tell(await this.look(session, verb, doing, request));
  }

  /** As `act`, but it is for the caller to show the outcome. */
  look<Verb extends keyof Actions>(
    session: Session,
    verb: Verb,
    doing: string,
    request: Partial<Actions[Verb]> = {},
  ): Promise<Outcome> {
    const attempt = (flags: string[]) => this.send(session, verb, doing, { ...request, ...flagFields(flags) });
    return followingHints(attempt, this.hintHandlers(`${session.name}: ${doing} failed`, session));
  }

  /** It offers no buttons after a failure. */
  private async send<Verb extends keyof Actions>(
    session: Session,
    verb: Verb,
    doing: string,
    request: Partial<Actions[Verb]> = {},
  ): Promise<Outcome> {
    const work = this.hub.client.act.bind(this.hub.client, session.id, verb, request);
    const outcome = await this.ui.follow(`${session.name}: ${doing}`, work, CANCELLABLE.includes(verb));
    await this.hub.store.refresh(); // no event tells of a port, a limit or a conflict
    return outcome;
  }

  /** It takes the place of what has failed, which is not tried again. */
  private takeInstead(next: Step, session?: Session): Promise<never> {
    void take(this.ui.vscode, next, session?.id);
    return Promise.reject(new Declined());
  }

  private tellOfEnd(outcome: Outcome): void {
    this.ui.tell(outcome, outcome.session && resumable(outcome.session, false) ? [RESUME] : []);
  }
}
