import { checkpointDetail, checkpointTitle, setUpWithoutKey } from "@jupyter-gpuext/hub-client";
import type { Session } from "@jupyter-gpuext/hub-client";
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { InputDialog } from "@jupyterlab/apputils";
import type { Services } from "./context";
import { showError } from "./dialogs";
import { gpuIcon } from "./icon";
import { resumeOffer } from "./placement";

export const NEW_NOTEBOOK = "gpuext:new-notebook";

async function pick<T>(title: string, items: readonly T[], label: (item: T) => string): Promise<T | undefined> {
  const labels = items.map(label);
  const { value } = await InputDialog.getItem({ title, items: labels });
  return items[labels.indexOf(value ?? "")];
}

/** Returns their ids. */
export function addCommands(app: JupyterFrontEnd, { store, notebooks, actions, moves, show }: Services): string[] {
  const sessions = () => store.state.sessions ?? [];
  const placement = () => notebooks.placement(notebooks.value.current);
  const current = () => store.session(placement().session?.id);
  const { attachTo } = moves;

  function add(name: string, label: string, run: () => unknown, isEnabled = () => true): string {
    const execute = async () => {
      try {
        await run();
      } catch (error) {
        void showError(label, error);
      }
    };
    app.commands.addCommand(`gpuext:${name}`, { label, execute, isEnabled });
    return `gpuext:${name}`;
  }

  /** For the current notebook's session, or else the only one, or else one that the user picks. */
  function addForSession(name: string, label: string, run: (session: Session) => unknown): string {
    const choose = () => (sessions().length > 1 ? pick(label, sessions(), (one) => one.name) : sessions()[0]);
    const onOne = async () => {
      const session = current() ?? (await choose());
      return session && run(session);
    };
    return add(name, label, onOne, () => sessions().length > 0);
  }

  async function restore(session: Session): Promise<unknown> {
    const checkpoints = await store.client.checkpoints(session.id);
    if (!checkpoints.length) throw new Error("There is no checkpoint yet. Run a cell first.");
    const chosen = await pick("Restore", checkpoints, (one) =>
      [checkpointTitle(one), checkpointDetail(one, Date.now()), one.id].join(" · "),
    );
    return chosen && actions.restore(session, chosen);
  }

  async function addKey(): Promise<unknown> {
    const keyed = (await store.client.providers()).filter((one) => !setUpWithoutKey(one));
    const chosen = await pick("Add a provider's key", keyed, (one) => one.title);
    return chosen && actions.addKey(chosen);
  }

  app.commands.addCommand(NEW_NOTEBOOK, {
    label: (args) => (args.isLauncher ? "GPU notebook" : "New GPU Notebook"),
    caption: "Open a new notebook, and choose a GPU for it",
    icon: (args) => (args.isLauncher ? gpuIcon : undefined),
    execute: async () => {
      const panel = await notebooks.create();
      show("Offers");
      return panel;
    },
  });
  return [
    NEW_NOTEBOOK,
    add("attach", "Attach This Notebook to a GPU…", () => show("Offers")),
    add("attach-ssh", "Attach This Notebook to an SSH Host…", () => attachTo("ssh")),
    add("attach-slurm", "Attach This Notebook to a Slurm Cluster…", () => attachTo("slurm")),
    add("attach-k8s", "Attach This Notebook to Kubernetes…", () => attachTo("k8s")),
    add("attach-local", "Attach This Notebook to a Box on This Machine", () => attachTo("local")),
    add(
      "detach",
      "Detach This Notebook",
      () => moves.detach(notebooks.value.current!),
      () => placement().where === "box",
    ),
    add(
      "resume",
      "Resume This Notebook's GPU Session",
      () => moves.resume(notebooks.value.current!),
      () => !!resumeOffer(placement()),
    ),
    addForSession("sleep", "Put the GPU Session to Sleep", actions.sleep),
    addForSession("wake", "Wake the GPU Session, or Keep It Awake", actions.wake),
    addForSession("checkpoint", "Checkpoint the GPU Session", actions.checkpoint),
    addForSession("restore", "Restore a Checkpoint…", restore),
    addForSession("limits", "Change the GPU Session's Limits…", actions.limits),
    addForSession("sync", "Sync the GPU Session's Files Now", actions.sync),
    addForSession("forward", "Forward a Port of the Box…", actions.forward),
    addForSession("terminal", "Open a Terminal on the Box", actions.terminal),
    addForSession("drill", "Drill a Preemption…", actions.drill),
    addForSession("down", "Shut Down the GPU Session…", actions.down),
    add("down-all", "Shut Down All GPU Sessions…", actions.downAll, () => sessions().length > 0),
    add("add-key", "Add a Provider's Key…", addKey),
    add("sessions", "Show GPU Sessions and Logs", () => show("Sessions")),
    add("spend", "Show GPU Spend", () => show("Spend")),
  ];
}
