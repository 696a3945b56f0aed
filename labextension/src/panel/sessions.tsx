import * as React from "react";
import { useHub, useNotebooks, useServices } from "../context";
import { gpuIcon } from "../icon";
import { OtherPlaces } from "./other-places";
import { Button, Loading, Note } from "./parts";
import { SessionCard } from "./session-card";

export function Sessions(): React.ReactElement | null {
  const { store, notebooks, show } = useServices();
  const { sessions, error } = useHub();
  const { current, attaching } = useNotebooks();
  if (!sessions && !error) return <Loading text="Looking for sessions" />;
  if (!sessions) {
    return (
      <div>
        <Note kind="error" text={error ?? ""} />
        <Button onClick={() => store.refresh()}>Try again</Button>
      </div>
    );
  }
  if (!sessions.length) return attaching ? null : <Welcome />;
  const own = notebooks.sessionOf(current);
  return (
    <>
      {current && !own && !attaching && (
        <Button kind="primary" onClick={() => show("Offers")}>
          Attach this notebook…
        </Button>
      )}
      {[...(own ? [own] : []), ...sessions.filter((session) => session !== own)].map((session) => (
        <SessionCard key={session.id} session={session} notebook={session === own ? current : null} />
      ))}
    </>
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
