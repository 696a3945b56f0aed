import {
  ANY_OFFER,
  arrange,
  attachWords,
  cautions,
  gpuName,
  hourly,
  inPlainWords,
  offerAge,
  offersRequest,
  setUpWithoutKey,
} from "@jupyter-gpuext/hub-client";
import type { Offer, OfferFilter, OfferList, OfferOrder, Step } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { useFetched, useHub, useServices, useValue } from "../context";
import { Sentence } from "../dialogs";
import { OfferFilters } from "./offer-filters";
import { OtherPlaces } from "./other-places";
import { Awaited, Button, Note, Section } from "./parts";

const PAGE = 30;
const TYPING_MS = 300;

/** It outlasts the tab, which is made anew each time that it is shown. */
let lastChoice = { filter: ANY_OFFER, order: "price" as OfferOrder };

export function Offers(): React.ReactElement {
  const { store, actions, notebooks, moves } = useServices();
  const { current } = useValue(notebooks);
  const isMoving = useValue(moves).length > 0;
  const keys = useValue(actions.keysAdded);
  const boxes = useHub().sessions?.filter(({ state }) => state === "ready" || state === "busy");
  const placement = notebooks.placement(current);
  const [choice, setChoice] = React.useState(lastChoice);
  const { filter, order } = choice;
  const [shown, setShown] = React.useState(PAGE);
  const request = offersRequest(filter);
  const providers = useFetched(() => store.client.providers(), String(keys));
  const asked = JSON.stringify([request, keys, boxes?.map(({ name, box_id }) => [name, box_id])]);
  const offers = useFetched(() => store.client.offers(request), asked, TYPING_MS);

  function choose(filter: OfferFilter, order: OfferOrder): void {
    setChoice((lastChoice = { filter, order }));
    setShown(PAGE);
  }

  async function attach(offer: Offer): Promise<void> {
    if (!(await moves.attach(attachWords(offer, filter), true))) offers.reload();
  }

  function taking({ flag, verb }: Step): (() => void) | undefined {
    if (flag === "spot") return () => choose({ ...filter, spot: true }, order);
    return verb === "offers" ? () => choose(ANY_OFFER, order) : undefined;
  }

  function button(offer: Offer): React.ReactElement {
    const own = placement.session;
    if (current && own?.box_id && offer.session && [own.name, ...own.shared_with].includes(offer.session)) {
      if (placement.where === "box") return <span className="gpuext-tag">in use</span>;
      return (
        <Button kind="primary" disabled={isMoving} onClick={() => moves.resume(current)}>
          Resume
        </Button>
      );
    }
    const provider = providers.value?.find(({ name }) => name === offer.provider);
    if (offer.needs_login && provider && !provider.key_source)
      return <Button onClick={() => actions.addKey(provider)}>Add a key</Button>;
    if (offer.needs) return <span className="gpuext-faint">Needs {inPlainWords(offer.needs).replaceAll("`", "")}</span>;
    const label = offer.session
      ? `Share the box of ${offer.session}`
      : `Attach ${gpuName(offer)} on ${offer.provider} for ${hourly(offer.price_per_hour)}`;
    return (
      <Button kind="primary" label={label} disabled={isMoving} onClick={() => attach(offer)}>
        {offer.session ? "Share" : "Attach"}
      </Button>
    );
  }

  function list({ offers: all, warnings, has_more }: OfferList): React.ReactElement {
    const fitting = arrange(all, filter, order);
    return (
      <>
        <p className="gpuext-line gpuext-faint" role="status">
          <span>{offers.isLoading ? "Asking the providers…" : `${fitting.length}${has_more ? "+" : ""} found`}</span>
          <span className="gpuext-clipped">for {current?.title.label ?? "a new notebook"}</span>
        </p>
        {!fitting.length && !offers.isLoading && <p>No offer passes these filters.</p>}
        <ul className="gpuext-rows" aria-label="Offers" aria-busy={offers.isLoading}>
          {fitting.slice(0, shown).map((offer, index) => (
            <OfferRow key={`${offer.id} ${index}`} offer={offer} button={button(offer)} />
          ))}
        </ul>
        {fitting.length > shown && <Button onClick={() => setShown(shown + PAGE)}>Show more</Button>}
        {warnings.map((warning) => (
          <Note key={warning} kind="warning" text={warning} />
        ))}
      </>
    );
  }

  const keyed = providers.value?.filter((provider) => provider.key_source);
  return (
    <>
      <OfferFilters filter={filter} order={order} providers={providers.value ?? []} onChange={choose} />
      <Section title={keyed?.length === 0 ? "No provider's key yet" : "Keys and other places"} badge={keyed?.length}>
        <Awaited fetched={providers} doing="Checking the keys">
          {(all) => (
            <ul className="gpuext-rows">
              {all.map((provider) => (
                <li key={provider.name}>
                  <div>
                    <p>{provider.title}</p>
                    {provider.summary && (
                      <p className="gpuext-faint">
                        <Sentence text={provider.summary} />
                      </p>
                    )}
                  </div>
                  {!setUpWithoutKey(provider) && (
                    <Button label={`Add a key for ${provider.title}`} onClick={() => actions.addKey(provider)}>
                      {provider.key_source ? "Replace" : "Add a key"}
                    </Button>
                  )}
                </li>
              ))}
            </ul>
          )}
        </Awaited>
        <div className="gpuext-buttons">
          <OtherPlaces />
        </div>
      </Section>
      <Awaited fetched={offers} doing="Asking the providers" taking={taking}>
        {list}
      </Awaited>
    </>
  );
}

function OfferRow({ offer, button }: { offer: Offer; button: React.ReactElement }): React.ReactElement {
  const reliability = offer.reliability !== null && `${(100 * offer.reliability).toFixed(1)}% reliable`;
  return (
    <li className="gpuext-offer" data-up={!!offer.session}>
      <p>
        <strong>{gpuName(offer)}</strong> {offer.spot && <span className="gpuext-tag">spot</span>}{" "}
        {offer.session && <span className="gpuext-tag">your box</span>}
      </p>
      <strong>{hourly(offer.price_per_hour)}</strong>
      <div className="gpuext-faint">
        <p>{[offer.provider, offer.region].filter(Boolean).join(" · ")}</p>
        <p>{[offerAge(offer), reliability].filter(Boolean).join(" · ")}</p>
        {cautions(offer).map(({ mark, meaning }) => (
          <React.Fragment key={mark}>
            <span className="gpuext-tag" title={meaning}>
              {mark}
            </span>{" "}
          </React.Fragment>
        ))}
      </div>
      {button}
    </li>
  );
}
