import {
  ANY_OFFER,
  arrange,
  cautions,
  gpuName,
  hourly,
  messageOf,
  offerAge,
  offersRequest,
  PLACES,
} from "@jupyter-gpuext/hub-client";
import type { HubClient, Offer, OfferFilter } from "@jupyter-gpuext/hub-client";
import type { QuickPickItem } from "vscode";
import { chosen } from "./ui.js";
import type { Api } from "./ui.js";

export interface Choice {
  offer?: Offer;
  /** Or only the scheme of one, whose address is still to be asked for. */
  target?: string;
  gpus?: string;
  maxPrice?: string;
}

type Item = QuickPickItem & Choice & { change?: "spot" | "filters" };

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

export async function pickOffer(vscode: Api, client: Pick<HubClient, "offers">, title: string): Promise<Choice> {
  const settings = vscode.workspace.getConfiguration("gpuext");
  let filter = { ...ANY_OFFER, gpu: settings.get<string>("gpu", ""), spot: settings.get<boolean>("spot", false) };
  for (;;) {
    const { change, offer, target } = chosen(await showOffers(vscode, client, title, filter));
    if (!change) return { offer, target, maxPrice: filter.maxPrice.trim() };
    filter = change === "spot" ? { ...filter, spot: !filter.spot } : await changeFilter(vscode, filter);
  }
}

function showOffers(vscode: Api, client: Pick<HubClient, "offers">, title: string, filter: OfferFilter) {
  const separator = (label: string) => ({ label, kind: vscode.QuickPickItemKind.Separator });
  const summary = [
    filter.gpu || "any GPU",
    filter.count > 1 && `${filter.count} of them`,
    filter.provider,
    filter.maxPrice && `up to $${filter.maxPrice}/h`,
  ];
  const controls: Item[] = [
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
  client
    .offers(offersRequest(filter))
    .then(({ offers }) => {
      pick.items = [...controls, separator("USD an hour"), ...offerItems(offers, filter)];
      pick.placeholder = "Type to narrow the offers, such as A100";
    })
    .catch((error: unknown) => (pick.placeholder = messageOf(error)))
    .finally(() => (pick.busy = false));
  return new Promise<Item | undefined>((resolve) => {
    pick.onDidAccept(() => pick.selectedItems[0] && resolve(pick.selectedItems[0]));
    pick.onDidHide(() => resolve(undefined));
    pick.show();
  }).finally(() => pick.dispose());
}

async function changeFilter({ window }: Api, filter: OfferFilter): Promise<OfferFilter> {
  const fields = [
    { name: "gpu", label: "GPU", prompt: "Such as A100, A100-80GB, H100:8 or 24GB" },
    { name: "count", label: "Count", prompt: "How many GPUs in the box" },
    { name: "provider", label: "Provider", prompt: "Such as vast or runpod" },
    { name: "maxPrice", label: "Highest price", prompt: "In USD an hour" },
  ] as const;
  const field = await window.showQuickPick(
    fields.map((one) => ({ ...one, description: String(filter[one.name] || "any") })),
  );
  const value = field && (await window.showInputBox({ prompt: field.prompt, value: String(filter[field.name]) }));
  if (!field || value === undefined) return filter;
  return { ...filter, [field.name]: field.name === "count" ? parseInt(value) || 1 : value.trim() };
}
