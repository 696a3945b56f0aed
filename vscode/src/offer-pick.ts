import {
  ANY_OFFER,
  arrange,
  cautions,
  checkpointDetail,
  gpuName,
  hourly,
  machine,
  messageOf,
  offerAge,
  offersRequest,
  PLACES,
  resumable,
} from "@jupyter-gpuext/hub-client";
import type { HubClient, Offer, OfferFilter, Session } from "@jupyter-gpuext/hub-client";
import type { QuickPickItem } from "vscode";
import { fillIn } from "./form.js";
import type { Ask } from "./form.js";
import { chosen } from "./ui.js";
import type { Api } from "./ui.js";

export interface Choice {
  offer?: Offer;
  /** Or only the scheme of one, whose address is still to be asked for. */
  target?: string;
  gpus?: string;
  maxPrice?: string;
  /** The session to take up again, with its variables and on its own target. */
  resume?: Session;
}

type Item = QuickPickItem & Choice & { change?: "spot" | "filters" };

type Offers = Pick<HubClient, "offers">;

const TYPING_MS = 300;

/** `isInUse` says that the notebook's kernel has the session's present variables. */
export function resumeItems(session: Session | undefined, isInUse: boolean): Item[] {
  const saved = session && resumable(session, isInUse);
  if (!session || !(saved || (session.box_id && !isInUse))) return [];
  const place = `${machine(session)}${session.box_id ? ", which is up" : ""}`;
  const detail = saved ? checkpointDetail(saved, Date.now()) : undefined;
  return [{ resume: session, label: `$(debug-continue) Resume ${session.name}`, description: `on ${place}`, detail }];
}

/** Those that have every word. They are shown whatever VS Code's own filter makes of the text. */
export function matching(items: readonly Item[], typed: string): Item[] {
  const words = typed.toLowerCase().split(/\s+/);
  const textOf = ({ label, description = "" }: Item) =>
    `${label.replace(/^\$\(.*?\)/, "")} ${description}`.toLowerCase();
  const hasWord = (item: Item, word: string) =>
    textOf(item)
      .split(/[\s,·]+/)
      .some((one) => one.startsWith(word));
  return items.filter((item) => words.every((word) => hasWord(item, word))).map(always);
}

function always(item: Item): Item {
  return { ...item, alwaysShow: true };
}

export function offerItems(offers: readonly Offer[], filter: OfferFilter): Item[] {
  return arrange(offers, filter, "price").map((offer) => ({
    offer,
    label: `${offer.session ? "Share" : hourly(offer.price_per_hour)}  ${gpuName(offer)}${offer.spot ? ", spot" : ""}`,
    description: [
      offer.provider,
      offer.region,
      offerAge(offer),
      offer.needs && `needs ${offer.needs_login ? "a key" : offer.needs}`,
    ]
      .filter(Boolean)
      .join(" · "),
    detail:
      cautions(offer)
        .map(({ mark, meaning }) => `$(warning) ${mark}: ${meaning}`)
        .join(" ") || undefined,
  }));
}

/** `first` go above all else. */
export async function pickOffer(vscode: Api, client: Offers, title: string, first: Item[]): Promise<Choice> {
  const settings = vscode.workspace.getConfiguration("gpuext");
  let filter = { ...ANY_OFFER, gpu: settings.get<string>("gpu", ""), spot: settings.get<boolean>("spot", false) };
  for (;;) {
    const { change, offer, target, resume } = chosen(await showOffers(vscode, client, title, filter, first));
    if (!change) return { offer, target, resume, maxPrice: filter.maxPrice.trim() };
    filter = change === "spot" ? { ...filter, spot: !filter.spot } : await changeFilter(vscode, client, filter);
  }
}

/** With a key, a provider's own list takes the place of the catalog's, and has other ids. */
export async function liveOfferLike(client: Offers, listed: Offer): Promise<Offer> {
  const { gpu, gpu_count: count, provider, spot } = listed;
  const filter = { ...ANY_OFFER, gpu, count, provider, spot };
  const offers = arrange((await client.offers(offersRequest(filter))).offers, filter, "price");
  const alike = offers.filter((one) => !one.session && gpuName(one) === gpuName(listed) && one.spot === spot);
  return alike.find(({ id }) => id === listed.id) ?? alike.find(({ region }) => region === listed.region) ?? listed;
}

/** Never empty: one row says why there is no offer. */
export async function findOffers(client: Offers, filter: OfferFilter): Promise<Item[]> {
  const none = (label: string, detail: string): Item[] => [{ change: "filters", label: `$(info) ${label}`, detail }];
  try {
    const { offers, warnings } = await client.offers(offersRequest(filter));
    const items = offerItems(offers, filter);
    const label = `Nobody offers ${filter.gpu || "a GPU"} now, with these filters`;
    return items.length ? items : none(label, warnings.join(" ") || "Try another GPU, or change the filters.");
  } catch (error) {
    return none(filter.gpu ? `No offer for ${filter.gpu}` : "No offers", messageOf(error));
  }
}

function showOffers(vscode: Api, client: Offers, title: string, filter: OfferFilter, first: Item[]) {
  const separator = (label: string) => ({ label, kind: vscode.QuickPickItemKind.Separator });
  const summary = [
    filter.gpu || "any GPU",
    filter.count > 1 && `${filter.count} of them`,
    filter.provider,
    filter.maxPrice && `up to $${filter.maxPrice}/h`,
  ];
  const controls: Item[] = [
    ...first,
    {
      change: "spot",
      label: `$(${filter.spot ? "pass-filled" : "circle-large-outline"}) Allow spot`,
      description: "cheaper, and may be taken back",
    },
    { change: "filters", label: "$(filter) Filters…", description: summary.filter(Boolean).join(", ") },
    { target: "local", label: "$(device-desktop) Try it on this machine", description: "free" },
    ...Object.entries(PLACES).map(([target, { name }]) => ({ target, label: `$(server) Use ${name}…` })),
  ];
  const pick = vscode.window.createQuickPick<Item>();
  Object.assign(pick, { title, items: controls, busy: true, matchOnDescription: true, ignoreFocusOut: true });
  pick.placeholder = "Asking the providers…";
  let listed: Item[] | undefined;
  let typing: ReturnType<typeof setTimeout> | undefined;
  const draw = () => {
    clearTimeout(typing);
    const typed = pick.value.trim();
    const found = matching([...controls, ...(listed ?? []).filter(({ offer }) => offer)], typed);
    pick.items = typed ? found : [...controls, ...(listed ? [separator("USD an hour"), ...listed] : [])];
    pick.busy = !listed || !pick.items.length;
    // Only the hub knows the spellings of a GPU, such as H100:8 or 24GB.
    if (listed && !pick.items.length) typing = setTimeout(() => void askHub(typed), TYPING_MS);
  };
  const askHub = async (gpu: string) => {
    const items = await findOffers(client, { ...filter, gpu });
    if (pick.value.trim() === gpu) Object.assign(pick, { items: items.map(always), busy: false });
  };
  void findOffers(client, filter).then((items) => {
    listed = items;
    pick.placeholder = "Type to narrow the offers, such as A100";
    draw();
  });
  pick.onDidChangeValue(draw);
  return new Promise<Item | undefined>((resolve) => {
    pick.onDidAccept(() => pick.selectedItems[0] && resolve(pick.selectedItems[0]));
    pick.onDidHide(() => resolve(undefined));
    pick.show();
  }).finally(() => {
    clearTimeout(typing);
    pick.dispose();
  });
}

async function changeFilter(vscode: Api, client: Offers, filter: OfferFilter): Promise<OfferFilter> {
  const fields = [
    { name: "gpu", label: "GPU", prompt: "Such as A100, A100-80GB, H100:8 or 24GB" },
    { name: "count", label: "Count", prompt: "How many GPUs in the box" },
    { name: "provider", label: "Provider", prompt: "Such as vast or runpod" },
    { name: "maxPrice", label: "Highest price", prompt: "In USD an hour" },
  ] as const;
  const field = await vscode.window.showQuickPick(
    fields.map((one) => ({ ...one, description: String(filter[one.name] || "any") })),
  );
  if (!field) return filter;
  const change = async (ask: Ask) => {
    const value = (await ask({ title: field.label, prompt: field.prompt, value: String(filter[field.name]) })).trim();
    if (field.name === "count" && !/^[1-9]\d*$/.test(value)) throw new Error("The count is a whole number, from 1.");
    const changed = { ...filter, [field.name]: field.name === "count" ? Number(value) : value };
    await client.offers(offersRequest(changed)); // the hub checks the field
    return changed;
  };
  return fillIn(vscode, change).catch(() => filter); // backing out leads to the list
}
