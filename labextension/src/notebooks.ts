import type { HubStore, Session } from "@jupyter-gpuext/hub-client";
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { whereNextCellRuns } from "./kernel";
import { Observable } from "./observable";
import { placementOf } from "./placement";
import type { KernelsWord, Placement } from "./placement";

/** What has been found out about one notebook. An answer counts only if no question was put after it. */
interface Known {
  own?: Session;
  said?: KernelsWord;
  lookups: number;
  questions: number;
}

/** The open notebooks, and where each one's cells run. Its value is the current one. */
export class Notebooks extends Observable<{ current: NotebookPanel | null }> {
  private readonly known = new Map<NotebookPanel, Known>();

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly tracker: INotebookTracker,
    private readonly store: HubStore,
  ) {
    super({ current: null });
    tracker.currentChanged.connect(() => this.changed());
    tracker.widgetAdded.connect((_, panel) => this.watch(panel));
    let before: readonly Session[] | null = null;
    store.subscribe(() => {
      const { sessions } = store.state;
      if (!sessions || (before && outline(sessions) === outline(before))) return;
      for (const [panel, known] of this.known) {
        const isAttached = (one: Session) => one.attached && one.kernel === kernelId(panel);
        // The cell that attached it may run for hours, and the kernel answers only then.
        if (sessions.some(isAttached) && !before?.some(isAttached)) known.said = undefined;
        void this.look(panel);
      }
      before = sessions;
    });
  }

  get panels(): NotebookPanel[] {
    return [...this.known.keys()];
  }

  placement(panel: NotebookPanel | null): Placement {
    const known = panel ? this.known.get(panel) : undefined;
    const sessions = panel ? (this.store.state.sessions ?? []) : [];
    const kernel = panel ? kernelId(panel) : undefined;
    const found = placementOf({ kernel, said: known?.said, sessions, own: known?.own });
    const runsHere = found.where === "unknown" && panel?.sessionContext.session?.kernel?.status === "busy";
    return runsHere ? { ...found, where: "laptop" } : found;
  }

  /** The open notebook whose session it is. */
  panelOf(session: Session): NotebookPanel | undefined {
    return (
      [this.value.current, ...this.panels].find((one) => this.placement(one).session?.id === session.id) ?? undefined
    );
  }

  async create(): Promise<NotebookPanel> {
    const kernelName = this.app.serviceManager.kernelspecs.specs?.default;
    return (await this.app.commands.execute("notebook:create-new", { kernelName })) as NotebookPanel;
  }

  /** Finds out anew. It does not wait for the kernel, which may be busy. */
  async look(panel: NotebookPanel): Promise<void> {
    const known = this.known.get(panel);
    if (!known || !this.store.state.sessions) return;
    const serial = ++known.lookups;
    const own = await this.store.client
      .sessionOfNotebook(panel.context.localPath, kernelId(panel))
      .catch(() => known.own);
    if (serial !== known.lookups) return;
    known.own = own;
    this.changed();
    if (own || known.said?.session) this.askKernel(panel, known);
  }

  private watch(panel: NotebookPanel): void {
    const known: Known = { lookups: 0, questions: 0 };
    const { sessionContext } = panel;
    const beginAnew = () => {
      known.said = undefined;
      known.questions++;
      this.changed();
    };
    let wasStarting = false;
    this.known.set(panel, known);
    panel.disposed.connect(() => this.known.delete(panel));
    panel.context.pathChanged.connect(() => void this.look(panel));
    sessionContext.kernelChanged.connect(() => {
      beginAnew();
      void this.look(panel);
    });
    sessionContext.statusChanged.connect((_, status) => {
      if (status.endsWith("starting") || status === "dead") {
        wasStarting = true;
        beginAnew();
        void this.store.refresh();
      } else if (status === "idle" && wasStarting) {
        wasStarting = false;
        void this.store.refresh().then(() => this.look(panel));
      } else if (!known.said && known.own) {
        this.changed();
      }
    });
    sessionContext.iopubMessage.connect((_, { header }) => {
      const { session, isInUse } = this.placement(panel);
      // A cell may bring the notebook back to its box, or to the laptop, without a change at the hub.
      const mayMove = !isInUse && (known.said?.session || (session && session.state !== "ended"));
      if (header.msg_type === "execute_input" && mayMove) this.askKernel(panel, known);
    });
    void this.look(panel);
  }

  private askKernel(panel: NotebookPanel, known: Known): void {
    const kernel = panel.sessionContext.session?.kernel;
    if (!kernel || kernel.isDisposed || kernel.status === "dead") return;
    const serial = ++known.questions;
    whereNextCellRuns(kernel).then(
      (said) => {
        if (serial !== known.questions) return;
        known.said = said;
        this.changed();
      },
      () => undefined, // a restart, after which it is asked again
    );
  }

  private changed(): void {
    this.set({ current: this.tracker.currentWidget });
  }
}

function kernelId(panel: NotebookPanel): string | undefined {
  return panel.sessionContext.session?.kernel?.id;
}

/** All of the hub's sessions that bears on where a notebook's cells run. */
function outline(sessions: readonly Session[]): string {
  return JSON.stringify(
    sessions.map((one) => [one.id, one.notebook, one.kernel, one.attached, one.is_detached, one.state === "ended"]),
  );
}
