import { checkpointDetail, resumable } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { serverRoot } from "../connection";
import { useFetched, useHub, useServices, useValue } from "../context";
import { gpuIcon } from "../icon";
import { underRoot } from "../paths";
import { resumeOffer } from "../placement";
import { OtherPlaces } from "./other-places";
import { Button, Loading, Note, Section } from "./parts";
import { SessionCard } from "./session-card";

export function Sessions(): React.ReactElement {
  const { store, notebooks, moves, show } = useServices();
  const { sessions, error } = useHub();
  const { current } = useValue(notebooks);
  const isMoving = useValue(moves).length > 0;
  if (!sessions && !error) return <Loading text="Looking for sessions" />;
  if (!sessions) {
    return (
      <div>
        <Note kind="error" text={error ?? ""} />
        <Button onClick={() => store.refresh()}>Try again</Button>
      </div>
    );
  }
  const placement = notebooks.placement(current);
  const { where, session } = placement;
  const own = session && (sessions.includes(session) || where === "nowhere" || resumeOffer(placement)) ? [session] : [];
  const cards = [...own, ...sessions.filter((one) => one !== session)];
  const canResume = !!resumeOffer(placement);
  return (
    <>
      {!cards.length && !isMoving && <Welcome />}
      {cards.length > 0 && current && (where === "laptop" || where === "nowhere") && !isMoving && (
        <Button kind={canResume ? undefined : "primary"} onClick={() => show("Offers")}>
          {canResume ? "Start anew on a GPU…" : "Attach this notebook…"}
        </Button>
      )}
      {cards.map((one) => (
        <SessionCard key={one.id} session={one} />
      ))}
      <Ended shown={cards.map(({ id }) => id)} />
    </>
  );
}

/** Those of other notebooks that have ended with variables. */
function Ended({ shown }: { shown: string[] }): React.ReactElement | null {
  const { store, actions, notebooks, moves } = useServices();
  const { value = [] } = useFetched(() => store.client.sessions(true), shown.join());
  const rows = value.flatMap((session) => {
    const { id, name, state, notebook: path } = session;
    const saved = resumable(session, false);
    if (state !== "ended" || shown.includes(id) || !saved || !path || !underRoot(serverRoot(), path)) return [];
    // Notebook 7 opens it in another tab, whose own card then has the button.
    const resume = async () => {
      const panel = (await actions.open(path)) && notebooks.value.current;
      if (panel) await panel.sessionContext.ready.then(() => notebooks.look(panel));
      if (panel && notebooks.panelOf(session) === panel) await moves.resume(panel);
    };
    return (
      <li key={id}>
        <div title={path}>
          <p>{name}</p>
          <p className="gpuext-faint">{checkpointDetail(saved, Date.now())}</p>
        </div>
        <Button label={`Resume ${name}`} onClick={resume}>
          Resume
        </Button>
      </li>
    );
  });
  if (!rows.length) return null;
  return (
    <Section title="Shut down, with saved variables" badge={rows.length}>
      <ul className="gpuext-rows gpuext-scroll">{rows}</ul>
    </Section>
  );
}

function Welcome(): React.ReactElement {
  const { show } = useServices();
  return (
    <div className="gpuext-welcome">
      <gpuIcon.react width="48px" />
      <h3>Run this notebook on a GPU</h3>
      <p>Your files and variables go with it. The GPU is released when idle, and the next cell wakes it.</p>
      <Button kind="primary" onClick={() => show("Offers")}>
        See GPUs and prices
      </Button>
      <OtherPlaces />
      <p className="gpuext-faint">Prices need no account. Nothing is rented before you agree to a price.</p>
    </div>
  );
}
