import { checkpointTitle, Declined, flagFields, followingHints, usd, wakePrice } from "@jupyter-gpuext/hub-client";
import type { Actions as Verbs, Checkpoint, Following, Outcome, Prompt } from "@jupyter-gpuext/hub-client";
import type { Provider, Session, TrashedFile } from "@jupyter-gpuext/hub-client";
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { gpuextCommand, serverRoot } from "./connection";
import type { Services } from "./context";
import { ask, confirm, reporting } from "./dialogs";
import { fillIn } from "./form";
import type { Form, Typed } from "./form";
import { fetchForm, keyForm, limitsForm, PORT_FORM } from "./forms";
import { warn } from "./notify";
import { Observable } from "./observable";
import { fullPath, underRoot } from "./paths";
import { hintHandlers, tell } from "./steps";

/** The hub calls these off when their request is aborted. */
const CANCELLABLE: readonly (keyof Verbs)[] = ["wake", "sleep", "checkpoint"];

/** What a button or a command does to a session. Each reports its own outcome, and none rejects. */
export class Actions {
  /** The questions that a dialog of ours is asking. */
  readonly asked = new Set<string>();
  /** How many keys have been stored from this page. */
  readonly keysAdded = new Observable(0);

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly services: Services,
  ) {}

  sleep = (session: Session) => this.act(session, "sleep", "Going to sleep");
  checkpoint = (session: Session) => this.act(session, "checkpoint", "Saving the variables");
  sync = (session: Session) => this.act(session, "sync", "Syncing the folder");
  undo = (session: Session, checkpoint: string) => this.act(session, "restore", "Restoring", { checkpoint });
  removePort = (session: Session, port: number) =>
    this.act(session, "forward", "Removing the port", { port, remove: true });

  keep = (session: Session, copy: string, keep: "original" | "copy") =>
    this.act(session, "conflict", "Settling the conflict", { copy, keep });

  putBack = (session: Session, { path, version }: TrashedFile) =>
    this.act(session, "trash", "Restoring the file", { paths: [path], version, restore: true });

  /** Also what puts off an idle sleep, which costs nothing new. */
  wake = async ({ id }: Session): Promise<boolean> => {
    const { store } = this.services;
    await store.refresh();
    const session = store.session(id);
    const price = session && wakePrice(session);
    if (!session || (price && !(await confirm(`Wake ${session.name}?`, price, "Rent")))) return false;
    return this.act(session, "wake", "Waking");
  };

  down = async (session: Session): Promise<boolean> => {
    const saved = `Its variables are saved, its files come home, and its box is released. It has cost ${usd(session.cost)}.`;
    const text = `${saved}\nThe notebook's cells then run on the laptop. Resume brings the variables back on a box.`;
    return (
      (await confirm(`Shut down ${session.name}?`, session.notebook ? text : saved, "Shut down", true)) &&
      this.release(session)
    );
  };

  downAll = async (): Promise<void> => {
    const sessions = this.services.store.state.sessions ?? [];
    const text = `The work of each is saved first: ${sessions.map((one) => one.name).join(", ")}.`;
    if (await confirm("Shut down every GPU session?", text, "Shut down all", true)) {
      await Promise.all(sessions.map((session) => this.release(session)));
    }
  };

  drill = async (session: Session): Promise<boolean> => {
    const text = "The box is taken away as a preemption would. A running cell fails unless its loop can go on.";
    const title = `Drill ${session.name}?`;
    return (await confirm(title, text, "Take it away", true)) && this.act(session, "drill", "Taking the box away");
  };

  restore = async (session: Session, checkpoint: Checkpoint): Promise<boolean> => {
    const what = "The variables go back to what they were then. The present ones are saved first. Files do not change.";
    const agrees = await confirm(
      `Restore checkpoint ${checkpoint.id}?`,
      `${checkpointTitle(checkpoint)}\n${what}`,
      "Restore",
    );
    return agrees && this.undo(session, checkpoint.id);
  };

  limits = (session: Session): Promise<boolean> => {
    const form = limitsForm(this.services.store.session(session.id) ?? session);
    return this.submit(form, (typed, following) => {
      const changed = form.fields.filter(({ name, value }) => typed[name] !== value);
      if (!changed.length) throw new Declined();
      const options = Object.fromEntries(changed.map(({ name }) => [name, typed[name]!]));
      return this.services.store.client.act(session.id, "set", { options }, following);
    });
  };

  forward = (session: Session): Promise<boolean> =>
    this.submit(PORT_FORM, (typed, following) => {
      // The hub says what a port is, if this is none.
      const [, port = 0, local] = /^(\d{1,5})(?::(\d{1,5}))?$/.exec(typed.port!.trim()) ?? [];
      const request = { port: Number(port), local: local ? Number(local) : null };
      return this.services.store.client.act(session.id, "forward", request, following);
    });

  fetch = (session: Session, path: string): Promise<boolean> =>
    this.submit(fetchForm(session, path), ({ to }, following) => {
      const request = { get: [path], to: fullPath(session.folder, to!.trim()) };
      return this.services.store.client.act(session.id, "files", request, following);
    });

  addKey = async (provider: Provider): Promise<boolean> => {
    const { client } = this.services.store;
    const isStored = await this.submit(keyForm(provider), ({ key }, following) =>
      client.login(provider.name, { key }, following),
    );
    if (isStored) this.keysAdded.set(this.keysAdded.value + 1);
    return isStored;
  };

  terminal = async (session: Session): Promise<boolean> => {
    if (!session.box_id && !(await this.wake(session))) return false;
    return reporting("Could not open a terminal", async () => {
      const terminal = await this.app.serviceManager.terminals.startNew();
      terminal.send({ type: "stdin", content: [`${gpuextCommand()} shell ${session.id.replace(/\W/g, "")}\r`] });
      await this.app.commands.execute("terminal:open", { name: terminal.name });
    });
  };

  /** Side by side. They are full paths, under the server's root. */
  open = (...paths: string[]): Promise<boolean> =>
    reporting("Could not open it", async () => {
      let ref: string | undefined;
      for (const path of paths) {
        const options = ref ? { mode: "split-right", ref } : {};
        const opening = this.app.commands.execute("docmanager:open", { path: underRoot(serverRoot(), path), options });
        ref = ((await opening) as { id: string } | undefined)?.id;
      }
    });

  answer = async (prompt: Prompt): Promise<void> => {
    this.asked.add(prompt.id);
    // Another front end may have been quicker.
    await this.services.store.client.answer(prompt.id, await ask(prompt)).catch(() => undefined);
    this.asked.delete(prompt.id);
  };

  /** As after `%gpu down`, the cells of its notebook then run on the laptop. */
  private async release(session: Session): Promise<boolean> {
    const { notebooks, moves } = this.services;
    const panel = notebooks.panelOf(session);
    const wasThere = panel && notebooks.placement(panel).isInUse;
    if (!(await this.act(session, "down", "Shutting down"))) return false;
    if (wasThere) await moves.useLaptop(panel, { ...session, state: "ended" });
    return true;
  }

  private act<Verb extends keyof Verbs>(
    session: Session,
    verb: Verb,
    doing: string,
    request: Partial<Verbs[Verb]> = {},
  ): Promise<boolean> {
    const { services } = this;
    const title = `${session.name}: ${doing}`;
    const attempt = (flags: string[]) =>
      services.tasks.run(title, (task) => {
        const cancelling = new AbortController();
        if (CANCELLABLE.includes(verb)) task.offer({ Cancel: () => cancelling.abort() });
        const following = { onEvent: this.listener(task.stage), signal: cancelling.signal };
        return services.store.client
          .act(session.id, verb, { ...request, ...flagFields(flags) }, following)
          .catch((error: unknown) => {
            throw cancelling.signal.aborted ? new Declined() : error;
          });
      });
    return this.conclude(`${title} failed`, () =>
      followingHints(attempt, hintHandlers(services, `${title} failed`, session)),
    );
  }

  private submit(form: Form, send: (typed: Typed, following: Following) => Promise<Outcome>): Promise<boolean> {
    return this.conclude(form.title, () =>
      fillIn(form, async (typed, open) => send(typed, { onEvent: this.listener(undefined, open.stepAside) })),
    );
  }

  private async conclude(title: string, work: () => Promise<Outcome>): Promise<boolean> {
    const hasWorked = await reporting(title, async () => tell(this.services, await work()));
    await this.services.store.refresh();
    return hasWorked;
  }

  private listener(progress?: (text: string) => void, beforeQuestion?: () => void): Following["onEvent"] {
    return ({ type, text, prompt }) => {
      if (type === "prompt" && prompt) {
        beforeQuestion?.();
        void this.answer(prompt);
      } else if (type === "warning" && text) warn(text);
      else if (text) progress?.(text);
    };
  }
}
