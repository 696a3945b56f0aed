import {
  consentLabel,
  Declined,
  flagWord,
  followingHints,
  GPUS_ASKED,
  magicLine,
  placeChoice,
  PLACES,
  priceConsent,
  withoutMereRetry,
} from "@jupyter-gpuext/hub-client";
import type { Outcome, Place, Session } from "@jupyter-gpuext/hub-client";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import type { Services } from "./context";
import { choose, reporting } from "./dialogs";
import { fillIn } from "./form";
import { runMagic, whereNextCellRuns } from "./kernel";
import { Observable } from "./observable";
import { hintHandlers, tell } from "./steps";
import type { Task } from "./tasks";

const ANSWERS_WITHIN_MS = 300;

/** Runs `%gpu` with these words, under the name of a stage. */
type Run = (stage: string, ...words: string[]) => Promise<Outcome>;

/** The user has chosen another box than the plan's. */
class OtherOffer extends Error {
  constructor(readonly id: string) {
    super();
  }
}

/** Takes a notebook's cells to a box and back, by `%gpu` lines. Its value is the notebooks that are on their way. */
export class Moves extends Observable<readonly NotebookPanel[]> {
  constructor(private readonly services: Services) {
    super([]);
  }

  /** `words` follow `attach`. */
  attach = (words: string[], rents: boolean): Promise<boolean> =>
    reporting("Could not attach", async () => this.toBox(await this.currentOrNew(), words, rents));

  attachTo = (place: "local" | Place): Promise<boolean> => {
    if (place === "local") return this.attach([place], false);
    const fields = [
      { name: "address", label: PLACES[place].asks, isRequired: place !== "k8s" },
      ...(place === "ssh" ? [] : [{ name: "gpus", label: GPUS_ASKED }]),
    ];
    return reporting("Could not attach", () =>
      fillIn({ title: `Attach to ${PLACES[place].name}`, fields, accept: "Attach" }, async (typed, form) => {
        const { target, gpus } = placeChoice(place, typed.address ?? "", typed.gpus ?? "");
        form.stepAside();
        await this.toBox(await this.currentOrNew(), [target, ...(gpus ? ["--gpus", gpus] : [])], false, true);
      }),
    );
  };

  resume = (panel: NotebookPanel): Promise<boolean> =>
    reporting("Could not resume", () =>
      this.toBox(panel, ["--resume"], this.services.notebooks.placement(panel).session?.rents ?? true),
    );

  detach = (panel: NotebookPanel): Promise<boolean> =>
    reporting("Could not detach", async () => {
      const { session } = this.services.notebooks.placement(panel);
      const outcome = await this.inKernel(panel, "Detaching", (run) =>
        followingHints(
          () => run("Bringing the work home", "detach"),
          hintHandlers(this.services, "Could not detach", session),
        ),
      );
      tell(this.services, outcome);
    });

  /** For a notebook whose session has ended or was taken over, so that its next cell does not fail to say so. */
  useLaptop = (panel: NotebookPanel, session: Session | undefined): Promise<boolean> =>
    reporting("Could not go back to the laptop", () => {
      const words = session?.state === "ended" ? ["down", session.id] : ["detach"];
      return this.inKernel(panel, "Detaching", (run) => run("Going back to the laptop", ...words));
    });

  private async currentOrNew(): Promise<NotebookPanel> {
    const { notebooks } = this.services;
    return notebooks.value.current ?? (await notebooks.create());
  }

  /** A rental is planned first, so that the user agrees to the price as it is now. */
  private async toBox(panel: NotebookPanel, words: string[], rents: boolean, isFromForm = false): Promise<void> {
    const { services } = this;
    const { session } = services.notebooks.placement(panel);
    const isResuming = words.includes("--resume");
    let agreed = "";
    const agrees = async (plan: Outcome) => {
      await agreeToPlan(panel, plan, !isResuming);
      return (agreed = plan.message);
    };
    try {
      const outcome = await this.inKernel(panel, isResuming ? "Resuming" : "Attaching", (run) => {
        const checkPrice = priceConsent(() => run("Checking the price", "attach", ...words, "--dry-run"), agrees);
        const attempt = async (flags: string[]) => {
          if (rents) await checkPrice();
          return run("Starting", "attach", ...words, ...flags.map(flagWord)).catch((error: unknown) => {
            throw isFromForm ? withoutMereRetry(error) : error;
          });
        };
        return followingHints(
          attempt,
          hintHandlers(services, `Could not ${isResuming ? "resume" : "attach"}`, session),
        );
      });
      services.show("Sessions");
      tell(services, { ...outcome, notes: outcome.notes.filter((note) => !agreed.includes(note)) });
    } catch (error) {
      if (!(error instanceof OtherOffer)) throw error;
      await this.toBox(panel, ["--offer", error.id], false);
    }
  }

  private async inKernel<T>(panel: NotebookPanel, doing: string, work: (run: Run) => Promise<T>): Promise<T> {
    const { tasks, store, notebooks } = this.services;
    if (this.value.includes(panel)) throw new Declined();
    this.set([...this.value, panel]);
    const cancelling = new AbortController();
    const { signal } = cancelling;
    const cancelled = new Promise<never>((_, reject) => signal.addEventListener("abort", () => reject(new Declined())));
    cancelled.catch(() => undefined);
    const cancel = { Cancel: () => cancelling.abort() };
    try {
      return await tasks.run(`${doing} ${panel.title.label}`, async (task) => {
        task.offer(cancel);
        if (!panel.sessionContext.isReady) task.stage("Waiting for the notebook's kernel");
        const kernel = await Promise.race([kernelOf(panel), cancelled]);
        return work(async (stage, ...words) => {
          // A request cannot be taken out of a kernel's queue, so it is sent only when its turn has come.
          await Promise.race([cancelled, this.untilFree(panel, kernel, task, cancel)]);
          task.offer({});
          const stop = { Cancel: () => (cancelling.abort(), kernel.interrupt()) };
          const watcher = { started: () => (task.stage(stage), task.offer(stop)), progress: task.stage };
          return runMagic(kernel, magicLine(...words), watcher).finally(() => task.offer(cancel));
        });
      });
    } catch (error) {
      throw signal.aborted ? new Declined() : error;
    } finally {
      await store.refresh();
      await notebooks.look(panel);
      this.set(this.value.filter((one) => one !== panel));
    }
  }

  private async untilFree(
    panel: NotebookPanel,
    kernel: Kernel.IKernelConnection,
    task: Task,
    cancel: object,
  ): Promise<void> {
    const timer = setTimeout(() => {
      if (kernel.status !== "busy") return task.stage("Waiting for the notebook's kernel");
      const cell = this.services.notebooks.placement(panel).session?.running?.find(({ kind }) => kind === "cell");
      task.stage(`Waiting for the running cell to end${cell ? `: ${cell.name}` : ""}`);
      task.offer({ "Interrupt it": () => kernel.interrupt(), ...cancel });
    }, ANSWERS_WITHIN_MS);
    await whereNextCellRuns(kernel).finally(() => clearTimeout(timer));
  }
}

/** Throws unless the user agrees, or the plan keeps the box that is up. */
async function agreeToPlan(panel: NotebookPanel, plan: Outcome, mayShare: boolean): Promise<void> {
  const label = consentLabel(plan);
  if (!label) return;
  const others = plan.steps.filter(({ flag, argument }) => mayShare && flag === "offer" && argument);
  const title = `${label} ${label === "Rent" ? "a GPU" : "a box"} for ${panel.title.label}?`;
  const pressed = await choose(title, plan.summary || plan.message, [...others.map((step) => step.label), label]);
  const other = others.find((step) => step.label === pressed);
  if (other) throw new OtherOffer(other.argument!);
}

async function kernelOf(panel: NotebookPanel): Promise<Kernel.IKernelConnection> {
  await panel.sessionContext.ready;
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel) throw new Error(`${panel.title.label} has no kernel. Choose a Python kernel for it, and try again.`);
  if ((await kernel.info).language_info.name !== "python") throw new Error("Only a Python kernel can be attached.");
  return kernel;
}
