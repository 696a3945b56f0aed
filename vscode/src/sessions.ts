import {
  ago,
  counted,
  flagFields,
  followingHints,
  machine,
  setUpWithoutKey,
  usd,
  wakePrice,
} from "@jupyter-gpuext/hub-client";
import type { Actions, HintHandlers, Session } from "@jupyter-gpuext/hub-client";
import { variables } from "./hub.js";
import type { Hub } from "./hub.js";
import { chosen } from "./ui.js";
import type { Ui } from "./ui.js";

const LIMITS = [
  { name: "idle", label: "Idle time", prompt: "Sleep after this long with no work, such as 30m, or off" },
  { name: "away", label: "Time away", prompt: "End the box after this long without the laptop, such as 3d, or off" },
  { name: "budget", label: "Budget", prompt: "In USD, or off" },
  { name: "max_time", label: "Longest time", prompt: "On boxes in all, such as 8h, or off" },
  { name: "max_price", label: "Highest price", prompt: "In USD an hour, or off" },
];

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

  /** The one that `isMeant` picks out, or else the only one, or else the user's choice. */
  async one(isMeant: (session: Session) => boolean): Promise<Session> {
    const sessions = await this.all();
    if (!sessions.length) throw new Error("There is no GPU session. Start one with GPU: Attach.");
    const items = sessions.map((session) => ({
      session,
      label: session.name,
      description: `${machine(session)} · ${session.state}`,
    }));
    const only = sessions.find(isMeant) ?? (sessions.length === 1 ? sessions[0] : undefined);
    return only ?? chosen(await this.ui.vscode.window.showQuickPick(items, { title: "Which session?" })).session;
  }

  sleep = (session: Session) => this.act(session, "sleep", "going to sleep");
  checkpoint = (session: Session) => this.act(session, "checkpoint", "saving the variables");
  sync = (session: Session) => this.act(session, "sync", "syncing");

  wake = async (session: Session): Promise<void> => {
    const price = wakePrice(session);
    if (price) await this.ui.agree(`Wake ${session.name}?`, price, "Rent");
    await this.act(session, "wake", "waking", { secrets: variables(session.secrets ?? []) });
  };

  restore = async (session: Session, checkpoint?: string): Promise<void> => {
    if (!checkpoint) {
      const items = (await this.hub.client.checkpoints(session.id)).map(({ id, created, variables }) => ({
        label: id,
        description: `${ago(created, Date.now())}, ${counted(variables.length, "variable")}`,
        detail: variables.slice(0, 20).join(", "),
      }));
      checkpoint = chosen(
        await this.ui.vscode.window.showQuickPick(items, { title: "Restore a checkpoint", matchOnDetail: true }),
      ).label;
    }
    await this.act(session, "restore", "restoring", { checkpoint });
  };

  forward = async (session: Session): Promise<void> => {
    const validateInput = (text: string) =>
      /^\d{1,5}(:\d{1,5})?$/.test(text) ? null : "Write it like 6006, or 6006:16006.";
    const typed = chosen(await this.ui.vscode.window.showInputBox({ prompt: "The box's port", validateInput }));
    const [port, local] = typed.split(":").map(Number);
    await this.act(session, "forward", "forwarding", { port, local });
  };

  limits = async (session: Session): Promise<void> => {
    const { window } = this.ui.vscode;
    const { name, prompt } = chosen(await window.showQuickPick(LIMITS, { title: `Limits of ${session.name}` }));
    await this.act(session, "set", "setting", { options: { [name]: chosen(await window.showInputBox({ prompt })) } });
  };

  down = async (session: Session): Promise<void> => {
    const detail = `Its variables are saved, its files come home, and its box is released. It has cost ${usd(session.cost)}.`;
    await this.ui.agree(`Shut down ${session.name}?`, detail, "Shut Down");
    await this.act(session, "down", "shutting down");
  };

  /** It offers no buttons after a failure, which its caller reports. */
  release = (session: Session) => this.send(session, "down", "shutting down");

  /** One that will not end must not keep the others running. */
  downAll = async (): Promise<void> => {
    const sessions = await this.all();
    if (!sessions.length) return this.ui.tell({ message: "There is no GPU session." });
    const detail = `The work of each is saved first: ${sessions.map(({ name }) => name).join(", ")}.`;
    await this.ui.agree("Shut down every GPU session?", detail, "Shut Down All");
    const results = await Promise.allSettled(sessions.map(this.release));
    const failures = results.flatMap((one, index) =>
      one.status === "rejected" ? [`${sessions[index]?.name}: ${(one.reason as Error).message}`] : [],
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
    const asking = {
      title: `Key for ${provider.title}`,
      prompt: `Get one at ${provider.key_page}`,
      password: true,
      ignoreFocusOut: true,
    };
    const key = chosen(await window.showInputBox(asking));
    this.ui.tell(
      await this.ui.follow("Checking the key", (following) => this.hub.client.login(provider.name, { key }, following)),
    );
  };

  /** How an error's hint is shown under `title`, and followed. */
  hintHandlers = (title: string, session?: Session): HintHandlers => ({
    // The last step is the default, and here that is the first button.
    choose: (text, labels) => this.ui.agree(title, text, ...[...labels].reverse()),
    verbs: {
      login: ({ argument }) => this.addKey(argument ?? undefined),
      wake: session && (() => this.wake(session)),
      set: session && (() => this.limits(session)),
    },
  });

  private act<Verb extends keyof Actions>(
    session: Session,
    verb: Verb,
    doing: string,
    request: Partial<Actions[Verb]> = {},
  ): Promise<void> {
    const attempt = (flags: string[]) => this.send(session, verb, doing, { ...request, ...flagFields(flags) });
    return followingHints(attempt, this.hintHandlers(`${session.name}: ${doing} failed`, session));
  }

  private async send<Verb extends keyof Actions>(
    session: Session,
    verb: Verb,
    doing: string,
    request: Partial<Actions[Verb]> = {},
  ) {
    const work = this.hub.client.act.bind(this.hub.client, session.id, verb, request);
    this.ui.tell(await this.ui.follow(`${session.name}: ${doing}`, work, verb === "wake"));
  }
}
