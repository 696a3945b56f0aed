import {
  askPlace,
  consentLabel,
  Declined,
  flagFields,
  flagWord,
  followingHints,
  isPlace,
  priceConsent,
  withoutMereRetry,
} from "@jupyter-gpuext/hub-client";
import type { Following, HintHandlers, Outcome, Schemas, Session } from "@jupyter-gpuext/hub-client";
import { realpathSync } from "node:fs";
import { basename, dirname } from "node:path";
import type { NotebookDocument } from "vscode";
import { fillIn } from "./form.js";
import { variables } from "./hub.js";
import type { Hub } from "./hub.js";
import { hasJupyter, kernelOf, runMagic } from "./jupyter.js";
import { liveOfferLike, pickOffer, resumeItems } from "./offer-pick.js";
import type { Choice } from "./offer-pick.js";
import type { Sessions } from "./sessions.js";
import { savedPath } from "./ties.js";
import type { Tie, Ties } from "./ties.js";
import { chosen } from "./ui.js";
import type { Ui } from "./ui.js";

/** One `attach`, by whichever way leads to the notebook or the folder. */
export type Attempt = (flags: string[], following: Required<Following>) => Promise<Outcome>;

/** A rental is planned first, so that the user agrees to the price as it is now. */
export async function attachWithConsent(
  ui: Ui,
  hintHandlers: (title: string) => HintHandlers,
  name: string,
  rents: boolean,
  attempt: Attempt,
): Promise<Outcome> {
  // Its summary has its warnings.
  const dryRun = async (following: Required<Following>) => ({
    ...(await attempt(["dry_run"], following)),
    warnings: [],
  });
  const checkPrice = priceConsent(
    () => ui.follow("Checking the price", dryRun, true),
    async (plan) => {
      const label = consentLabel(plan);
      return !label || ui.agree(`${label} a GPU for ${name}?`, plan.summary || plan.message, label);
    },
  );
  const attach = async (flags: string[]) => {
    if (rents) await checkPrice();
    return ui.follow(`Attaching ${name}`, (following) => attempt(flags, following), true);
  };
  const outcome = await followingHints(attach, hintHandlers(`Could not attach ${name}`));
  ui.tell(outcome);
  return outcome;
}

/** Attaches a notebook or a folder, after asking where to. */
export class Attacher {
  constructor(
    private readonly ui: Ui,
    private readonly hub: Hub,
    private readonly sessions: Pick<Sessions, "addKey" | "hintHandlers">,
    private readonly ties: Ties,
  ) {}

  /** Through Microsoft's extension. False if it has no kernel for this notebook, and our own is to run its cells. */
  async throughJupyter(notebook: NotebookDocument, given?: Choice): Promise<boolean> {
    const { vscode } = this.ui;
    const kernel = await kernelOf(vscode, notebook.uri);
    if (!kernel) {
      if (!hasJupyter(vscode)) return false;
      const detail =
        "The Jupyter extension lets others use a kernel only after a cell has run. Run one, and attach again.";
      const ours = notebook.notebookType === "jupyter-notebook" ? ["Use the GPU Session Kernel Instead"] : [];
      await this.ui.agree("This notebook's kernel has not started", detail, ...ours);
      return false;
    }
    const name = basename(notebook.uri.path);
    const session = await this.ties.sessionOf(notebook.uri);
    const choice = given ?? (await this.pick(name, session, !!session?.attached));
    await this.carryOut(name, choice, ({ offer, target }, options) => {
      const place = offer ? ["--offer", offer.id] : target ? [target] : [];
      const words = ["attach", ...place, ...Object.entries(options).flatMap(([key, value]) => [flagWord(key), value])];
      return (flags, following) =>
        runMagic(vscode, kernel, this.hub.store, [...words, ...flags.map(flagWord)], following);
    });
    return true;
  }

  /** For our own kernel. */
  async notebook({ uri }: NotebookDocument, given?: Choice): Promise<Tie> {
    const isInUse = !!(await this.ties.inUse(uri));
    const name = basename(savedPath(uri));
    const choice = given ?? (await this.pick(name, await this.ties.sessionOf(uri), isInUse));
    const [path, relay] = [savedPath(uri), await this.ties.relayFor(uri)];
    const { id } = await this.direct({ key: path, notebook: path, default_folder: dirname(path), relay }, choice);
    return { session: id, relay };
  }

  async folder(path: string | undefined, given?: Choice): Promise<Session> {
    const { workspace, window } = this.ui.vscode;
    const folders = workspace.workspaceFolders ?? [];
    if (!path && !folders.length)
      throw new Error("Open a notebook or a folder first, so that there is something to attach.");
    path ??= chosen(folders.length > 1 ? await window.showWorkspaceFolderPick() : folders[0]).uri.fsPath;
    const key = realpathSync(path);
    await this.hub.start();
    const session = await this.hub.sessionOfKey(key);
    const choice = given ?? (await this.pick(basename(key), session, session?.state !== "ended"));
    return this.direct({ key, default_folder: key }, choice);
  }

  private async direct(place: Partial<Schemas["AttachRequest"]> & { key: string }, choice: Choice): Promise<Session> {
    const { context, secrets } = await this.hub.start(true);
    const { session } = await this.carryOut(basename(place.key), choice, ({ offer, target }, options) => {
      const request = { ...place, target, offer: offer?.id, options, context, secrets: variables(secrets) };
      return (flags, following) => this.hub.client.attach({ ...request, ...flagFields(flags) }, following);
    });
    await this.hub.store.refresh();
    return chosen(session);
  }

  /** `isInUse` says that the notebook's kernel has the session's present variables. */
  private async pick(name: string, session: Session | undefined, isInUse: boolean): Promise<Choice> {
    await this.hub.start();
    const choice = await pickOffer(this.ui.vscode, this.hub.client, `Attach ${name}`, resumeItems(session, isInUse));
    const { offer } = choice;
    if (offer?.needs_login) {
      await this.sessions.addKey(offer.provider);
      return { ...choice, offer: await liveOfferLike(this.hub.client, offer) };
    }
    if (offer?.needs) {
      this.ui.warn(`Renting that needs ${offer.needs}.`);
      throw new Declined();
    }
    return choice;
  }

  /** The address of a place is asked for until it has worked. */
  private async carryOut(
    name: string,
    choice: Choice,
    attemptFor: (choice: Choice, options: Record<string, string>) => Attempt,
  ): Promise<Outcome> {
    const { ui, sessions } = this;
    const { offer, resume, target } = choice;
    if (isPlace(target)) {
      return fillIn(ui.vscode, async (ask) => {
        const place = chosen(await askPlace(target, (title, prompt) => ask({ title, prompt })));
        const attempt = attemptFor(place, this.options(place));
        return attachWithConsent(ui, sessions.hintHandlers, name, false, (...given) =>
          attempt(...given).catch((error: unknown) => {
            throw withoutMereRetry(error);
          }),
        );
      });
    }
    const attempt = attemptFor(choice, resume ? {} : this.options(choice));
    // The box may have gone while the list was open, so only the plan says whether one is rented.
    const rents = !!(offer ?? resume?.rents);
    return attachWithConsent(ui, sessions.hintHandlers, name, rents, (flags, following) =>
      attempt(resume ? ["resume", ...flags] : flags, following),
    );
  }

  private options({ maxPrice, gpus }: Choice): Record<string, string> {
    const idle = this.ui.vscode.workspace.getConfiguration("gpuext").get<string>("idle", "");
    return { ...(idle ? { idle } : {}), ...(maxPrice ? { max_price: maxPrice } : {}), ...(gpus ? { gpus } : {}) };
  }
}
