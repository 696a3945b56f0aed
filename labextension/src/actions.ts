import { Declined, flagFields, followingHints, usd, wakePrice } from "@jupyter-gpuext/hub-client";
import type {
  Actions as Verbs,
  Following,
  HintHandlers,
  HubStore,
  Outcome,
  Provider,
  Session,
} from "@jupyter-gpuext/hub-client";
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { InputDialog, Notification } from "@jupyterlab/apputils";
import { gpuextCommand } from "./connection";
import { ask, askLimits, choose, confirm, showError } from "./dialogs";
import { notify } from "./notify";

/** What a button or a command does to a session. Each reports its own outcome, and none rejects. */
export class Actions {
  /** The questions that a dialog of ours is asking. */
  readonly asked = new Set<string>();

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly store: HubStore,
  ) {}

  sleep = (session: Session) => this.act(session, "sleep", "Going to sleep");
  checkpoint = (session: Session) => this.act(session, "checkpoint", "Saving the variables");
  sync = (session: Session) => this.act(session, "sync", "Syncing the folder");

  /** Also what puts off an idle sleep, which costs nothing new. */
  wake = async ({ id }: Session): Promise<boolean> => {
    await this.store.refresh();
    const session = this.store.session(id);
    if (!session || !(await agreesToWake(session))) return false;
    return this.act(session, "wake", "Waking", {}, new AbortController());
  };

  down = async (session: Session): Promise<boolean> => {
    const text = `Its variables are saved, its files come home, and its box is released. It has cost ${usd(session.cost)}.`;
    return (await confirm(`Shut down ${session.name}?`, text, "Shut down", true)) && this.release(session);
  };

  downAll = async (): Promise<void> => {
    const sessions = this.store.state.sessions ?? [];
    const text = `The work of each is saved first: ${sessions.map((one) => one.name).join(", ")}.`;
    if (await confirm("Shut down every GPU session?", text, "Shut down all", true)) {
      await Promise.all(sessions.map(this.release));
    }
  };

  release = (session: Session) => this.act(session, "down", "Shutting down");

  drill = async (session: Session): Promise<boolean> => {
    const text = "The box is taken away as a preemption would. A running cell fails unless its loop can go on.";
    const title = `Drill ${session.name}?`;
    return (await confirm(title, text, "Take it away", true)) && this.act(session, "drill", "Taking the box away");
  };

  restore = async (session: Session, checkpoint: string): Promise<boolean> => {
    const text = "The variables go back to what they were then. The present ones are saved first. Files do not change.";
    const agrees = await confirm(`Restore checkpoint ${checkpoint}?`, text, "Restore");
    return agrees && this.act(session, "restore", "Restoring", { checkpoint });
  };

  limits = async (session: Session): Promise<boolean> => {
    const options = await askLimits(session);
    return options !== null && this.act(session, "set", "Setting the limits", { options });
  };

  forward = async (session: Session): Promise<boolean> => {
    const { value } = await InputDialog.getNumber({ title: "Forward a port", label: "The box's port", value: 6006 });
    return value !== null && this.act(session, "forward", "Forwarding", { port: Math.trunc(value) || 0 });
  };

  terminal = async (session: Session): Promise<void> => {
    if (!session.box_id && !(await this.wake(session))) return;
    try {
      const terminal = await this.app.serviceManager.terminals.startNew();
      terminal.send({ type: "stdin", content: [`${gpuextCommand()} shell ${session.id.replace(/\W/g, "")}\r`] });
      await this.app.commands.execute("terminal:open", { name: terminal.name });
    } catch (error) {
      void showError("Could not open a terminal", error);
    }
  };

  addKey = async ({ name, title, key_page }: Provider): Promise<boolean> => {
    const label = key_page ? `Get one at ${key_page}` : "Key";
    const { value: key } = await InputDialog.getPassword({
      title: `Key for ${title}`,
      label,
      okLabel: "Check and store",
    });
    const login = (following: Following) => this.store.client.login(name, { key }, following);
    return !!key && this.follow("Checking the key", login);
  };

  /** How an error's hint is shown under `title`, and followed. */
  hintHandlers(title: string, session?: Session): HintHandlers {
    const must = async (action: Promise<boolean>) => {
      if (!(await action)) throw new Declined();
    };
    const verbs: HintHandlers["verbs"] = {
      login: async ({ argument }) => {
        const provider = (await this.store.client.providers()).find(({ name }) => name === argument);
        if (provider) await must(this.addKey(provider));
      },
      wake: session && (() => must(this.wake(session))),
      set: session && (() => must(this.limits(session))),
    };
    return { choose: (text, labels) => choose(title, text, labels), verbs };
  }

  answer = async (prompt: Parameters<typeof ask>[0] & { id: string }): Promise<void> => {
    this.asked.add(prompt.id);
    // Another front end may have been quicker.
    await this.store.client.answer(prompt.id, await ask(prompt)).catch(() => undefined);
    this.asked.delete(prompt.id);
  };

  private act<Verb extends keyof Verbs>(
    session: Session,
    verb: Verb,
    doing: string,
    request: Partial<Verbs[Verb]> = {},
    cancelling?: AbortController,
  ): Promise<boolean> {
    const title = `${session.name}: ${doing}`;
    const work = (following: Following) =>
      followingHints(
        (flags) => this.store.client.act(session.id, verb, { ...request, ...flagFields(flags) }, following),
        this.hintHandlers(`${title} failed`, session),
      );
    return this.follow(title, work, cancelling);
  }

  private async follow(
    doing: string,
    work: (following: Following) => Promise<Outcome>,
    cancelling?: AbortController,
  ): Promise<boolean> {
    const actions = cancelling ? [{ label: "Cancel", callback: () => cancelling.abort() }] : [];
    const id = Notification.emit(doing, "in-progress", { autoClose: false, actions });
    const onEvent: Following["onEvent"] = ({ type, text, prompt }) => {
      if (type === "prompt" && prompt) void this.answer(prompt);
      else if (type === "progress" && text) Notification.update({ id, message: text });
      else if (type === "warning" && text) notify(text, "warning");
    };
    try {
      const { message, warnings, session } = await work({ onEvent, signal: cancelling?.signal });
      for (const warning of new Set(warnings)) notify(warning, "warning");
      notify(message, session?.unreleased?.length ? "error" : "success");
      return true;
    } catch (error) {
      if (!cancelling?.signal.aborted) void showError(`${doing} failed`, error);
      return false;
    } finally {
      Notification.dismiss(id);
      void this.store.refresh();
    }
  }
}

function agreesToWake(session: Session): Promise<boolean> | boolean {
  const price = wakePrice(session);
  return !price || confirm(`Wake ${session.name}?`, price, "Rent");
}
