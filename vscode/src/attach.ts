import {
  askPlace,
  Declined,
  flagFields,
  flagWord,
  followingHints,
  isPlace,
  priceConsent,
} from "@jupyter-gpuext/hub-client";
import type { Following, HintHandlers, Outcome, Schemas, Session } from "@jupyter-gpuext/hub-client";
import { randomBytes } from "node:crypto";
import { realpathSync } from "node:fs";
import { basename, dirname } from "node:path";
import type { NotebookDocument } from "vscode";
import { variables } from "./hub.js";
import type { Hub } from "./hub.js";
import { hasJupyter, kernelOf, runMagic } from "./jupyter.js";
import { pickOffer } from "./offer-pick.js";
import type { Choice } from "./offer-pick.js";
import type { Sessions } from "./sessions.js";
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
  const run = (title: string, flags: string[]) => ui.follow(title, (following) => attempt(flags, following), true);
  const checkPrice = priceConsent(
    () => run("Checking the price", ["dry_run"]),
    ({ message }) => ui.agree(`Rent a GPU for ${name}?`, message, "Rent"),
  );
  const attach = async (flags: string[]) => {
    if (rents) await checkPrice();
    return run(`Attaching ${name}`, flags);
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
  ) {}

  /** Through Microsoft's extension. False if it has no kernel for this notebook, and our own is to run its cells. */
  async throughJupyter(notebook: NotebookDocument, target?: string): Promise<boolean> {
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
    const choice = await this.choose(name, target);
    const options = Object.entries(this.options(choice)).flatMap(([key, value]) => [flagWord(key), value]);
    const words = ["attach", ...(choice.offer ? ["--offer", choice.offer.id] : [choice.target ?? ""]), ...options];
    await attachWithConsent(this.ui, this.sessions.hintHandlers, name, !!choice.offer, (flags, following) =>
      runMagic(vscode, kernel, this.hub.store, [...words, ...flags.map(flagWord)], following),
    );
    return true;
  }

  /** For our own kernel. Returns the id under which its socket is to be opened too. */
  async notebook(notebook: NotebookDocument, relay: string | undefined, target?: string): Promise<[Session, string]> {
    if (notebook.uri.scheme !== "file") throw new Error("Save the notebook first, so that it has a folder to sync.");
    const path = realpathSync(notebook.uri.fsPath);
    relay ??= randomBytes(8).toString("hex");
    return [await this.direct({ key: path, notebook: path, default_folder: dirname(path), relay }, target), relay];
  }

  async folder(path: string | undefined, target?: string): Promise<Session> {
    const { workspace, window } = this.ui.vscode;
    const folders = workspace.workspaceFolders ?? [];
    if (!path && !folders.length)
      throw new Error("Open a notebook or a folder first, so that there is something to attach.");
    path ??= chosen(folders.length > 1 ? await window.showWorkspaceFolderPick() : folders[0]).uri.fsPath;
    return this.direct({ key: realpathSync(path), default_folder: realpathSync(path) }, target);
  }

  private async direct(place: Partial<Schemas["AttachRequest"]> & { key: string }, target?: string): Promise<Session> {
    const name = basename(place.key);
    const choice = await this.choose(name, target);
    const { context, secrets } = await this.hub.start(true);
    const wish = { target: choice.target, offer: choice.offer?.id, options: this.options(choice) };
    const request = { ...place, ...wish, context, secrets: variables(secrets) };
    const { session } = await attachWithConsent(
      this.ui,
      this.sessions.hintHandlers,
      name,
      !!choice.offer,
      (flags, following) => this.hub.client.attach({ ...request, ...flagFields(flags) }, following),
    );
    await this.hub.store.refresh();
    return chosen(session);
  }

  private async choose(name: string, target?: string): Promise<Choice> {
    await this.hub.start();
    const choice: Choice = target ? { target } : await pickOffer(this.ui.vscode, this.hub.client, `Attach ${name}`);
    if (isPlace(choice.target)) {
      const ask = (title: string, prompt: string) => this.ui.vscode.window.showInputBox({ title, prompt });
      return chosen(await askPlace(choice.target, ask));
    }
    const { offer } = choice;
    if (offer?.needs_login) await this.sessions.addKey(offer.provider);
    else if (offer?.needs) {
      this.ui.warn(`Renting that needs ${offer.needs}.`);
      throw new Declined();
    }
    return choice;
  }

  private options({ maxPrice, gpus }: Choice): Record<string, string> {
    const idle = this.ui.vscode.workspace.getConfiguration("gpuext").get<string>("idle", "");
    return { ...(idle ? { idle } : {}), ...(maxPrice ? { max_price: maxPrice } : {}), ...(gpus ? { gpus } : {}) };
  }
}
