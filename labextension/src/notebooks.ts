import { Declined, flagWord, followingHints, magicLine, priceConsent } from "@jupyter-gpuext/hub-client";
import type { HubStore, Outcome, Session } from "@jupyter-gpuext/hub-client";
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import type { Actions } from "./actions";
import { confirm, showError } from "./dialogs";
import { attachedSession, runMagic } from "./kernel";
import type { Progress } from "./kernel";
import { notify } from "./notify";

export interface Attaching {
  notebook: string;
  stages: (Progress & { sinceMs: number })[];
  /** Absent while the kernel is busy with something else, which an interrupt would hit. */
  cancel?: () => void;
}

export interface NotebooksState {
  current: NotebookPanel | null;
  attaching: Attaching | null;
  /** By kernel id, what kernels have said of themselves. */
  sessions: Readonly<Record<string, string | null>>;
}

/** The open notebooks: where each one's cells run, and moving them elsewhere. */
export class Notebooks {
  state: NotebooksState = { current: null, attaching: null, sessions: {} };
  private readonly listeners = new Set<() => void>();
  private readonly asking = new Set<string>();

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly tracker: INotebookTracker,
    private readonly store: HubStore,
    private readonly actions: Actions,
  ) {
    tracker.currentChanged.connect((_, current) => this.set({ current }));
    tracker.widgetAdded.connect((_, panel) => {
      panel.context.pathChanged.connect(() => this.set({}));
      panel.sessionContext.kernelChanged.connect(() => this.askKernels());
      panel.sessionContext.statusChanged.connect((_, status) => status.endsWith("starting") && this.forget(panel));
    });
    let seen = store.state.sessions;
    store.subscribe(() => {
      if (seen !== (seen = store.state.sessions)) this.askKernels();
    });
  }

  subscribe = (listener: () => void): (() => void) => {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  };

  sessionOf(panel: NotebookPanel | null): Session | undefined {
    const kernel = panel?.sessionContext.session?.kernel?.id;
    if (!kernel) return undefined;
    const isIts = (one: Session) => (one.attached && one.kernel === kernel) || one.id === this.state.sessions[kernel];
    return this.store.state.sessions?.find((one) => one.state !== "ended" && isIts(one));
  }

  async create(): Promise<NotebookPanel> {
    const kernelName = this.app.serviceManager.kernelspecs.specs?.default;
    return (await this.app.commands.execute("notebook:create-new", { kernelName })) as NotebookPanel;
  }

  /** `words` follow `attach`. A rental is planned first, so that the user agrees to the price as it is now. */
  async attach(words: string[], rents: boolean): Promise<boolean> {
    if (this.state.attaching) return false;
    let isCancelled = false;
    try {
      const panel = this.tracker.currentWidget ?? (await this.create());
      this.set({ attaching: { notebook: panel.title.label, stages: [] } });
      this.stage({ text: "Waiting for the notebook's kernel", stage: "kernel" });
      const kernel = await kernelOf(panel);
      const cancel = () => {
        isCancelled = true;
        void kernel.interrupt();
      };
      const run = async (stage: string, flags: string[]) => {
        if (isCancelled) throw new Declined();
        return runMagic(kernel, magicLine("attach", ...words, ...flags.map(flagWord)), {
          started: () => this.stage({ text: stage, stage }, cancel),
          progress: (progress) => this.stage(progress, cancel),
        }).finally(() => this.stage(null));
      };
      const checkPrice = priceConsent(
        () => run("Checking the price", ["dry_run"]),
        async ({ message, warnings = [] }) =>
          !isCancelled && confirm(`Rent a GPU for ${panel.title.label}?`, [message, ...warnings].join("\n"), "Rent"),
      );
      const attempt = async (flags: string[]) => {
        if (rents) await checkPrice();
        return run("Starting", flags);
      };
      tell(await followingHints(attempt, this.actions.hintHandlers("Could not attach", this.sessionOf(panel))));
      return true;
    } catch (error) {
      if (!isCancelled) void showError("Could not attach", error);
      return false;
    } finally {
      await this.store.refresh();
      this.set({ attaching: null });
    }
  }

  async detach(panel: NotebookPanel): Promise<void> {
    const busy = Notification.emit("Bringing the work home", "in-progress", { autoClose: false });
    try {
      const kernel = await kernelOf(panel);
      const handlers = this.actions.hintHandlers("Could not detach", this.sessionOf(panel));
      tell(await followingHints(() => runMagic(kernel, magicLine("detach")), handlers));
      this.forget(panel);
    } catch (error) {
      void showError("Could not detach", error);
    } finally {
      Notification.dismiss(busy);
    }
  }

  /** A stage that only counts on, such as an upload, stays one line. */
  private stage(progress: Progress | null, cancel?: () => void): void {
    if (!this.state.attaching) return;
    const stages = [...this.state.attaching.stages];
    const last = stages.at(-1);
    if (last && last.stage === progress?.stage) stages.splice(-1, 1, { ...last, ...progress });
    else if (progress) stages.push({ ...progress, sinceMs: Date.now() });
    this.set({ attaching: { ...this.state.attaching, stages, cancel } });
  }

  /** The hub cannot tell a kernel that rests while its session sleeps from one that was restarted. */
  private askKernels(): void {
    this.set({});
    this.tracker.forEach((panel) => {
      const kernel = panel.sessionContext.session?.kernel;
      const isInDoubt = this.store.state.sessions?.some((one) => one.kernel === kernel?.id && !one.attached);
      if (!kernel || !(isInDoubt || this.state.sessions[kernel.id]) || this.asking.has(kernel.id)) return;
      this.asking.add(kernel.id);
      attachedSession(kernel)
        .then((session) => this.set({ sessions: { ...this.state.sessions, [kernel.id]: session } }))
        .catch(() => this.forget(panel))
        .finally(() => this.asking.delete(kernel.id));
    });
  }

  private forget(panel: NotebookPanel): void {
    this.set({ sessions: { ...this.state.sessions, [panel.sessionContext.session?.kernel?.id ?? ""]: null } });
    setTimeout(() => void this.store.refresh(), 500);
  }

  private set(change: Partial<NotebooksState>): void {
    this.state = { ...this.state, ...change };
    for (const listener of [...this.listeners]) listener();
  }
}

async function kernelOf(panel: NotebookPanel): Promise<Kernel.IKernelConnection> {
  await panel.sessionContext.ready;
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel) throw new Error(`${panel.title.label} has no kernel. Choose a Python kernel for it, and try again.`);
  if ((await kernel.info).language_info.name !== "python") throw new Error("Only a Python kernel can be attached.");
  return kernel;
}

function tell({ message, summary, notes = [], warnings = [] }: Outcome): void {
  for (const note of [...warnings, ...notes]) notify(note, "warning");
  notify(summary || message, "success");
}
