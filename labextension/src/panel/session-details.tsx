import { checkpointDetail, checkpointTitle } from "@jupyter-gpuext/hub-client";
import type { Checkpoint, Session } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { useFetched, useHub, useServices } from "../context";
import { Awaited, Button } from "./parts";

const LOG_LINES = 200;

export function Checkpoints({ session }: { session: Session }): React.ReactElement {
  const { store, actions } = useServices();
  const fetched = useFetched(() => store.client.checkpoints(session.id), `${session.checkpoint?.id} ${session.state}`);
  const row = (checkpoint: Checkpoint) => {
    const { id, variables, skipped } = checkpoint;
    return (
      <li key={id} aria-label={`Checkpoint ${id}`}>
        <div title={`Checkpoint ${id}: ${variables.join(", ")}`}>
          <p className="gpuext-clipped">{checkpointTitle(checkpoint)}</p>
          <p className="gpuext-faint">{checkpointDetail(checkpoint, Date.now())}</p>
          {skipped.length > 0 && (
            <p className="gpuext-faint gpuext-clipped" title={skipped.join(", ")}>
              Not saved: {skipped.join(", ")}
            </p>
          )}
        </div>
        {id === session.checkpoint?.id ? (
          <span className="gpuext-tag">current</span>
        ) : (
          <Button onClick={() => actions.restore(session, checkpoint)}>Restore</Button>
        )}
      </li>
    );
  };
  return (
    <Awaited fetched={fetched} doing="Listing checkpoints">
      {(list) =>
        list.length ? (
          <ul className="gpuext-rows gpuext-scroll">{list.map(row)}</ul>
        ) : (
          <p className="gpuext-faint">One is made after each cell.</p>
        )
      }
    </Awaited>
  );
}

export function Ports({ session }: { session: Session }): React.ReactElement {
  const { actions } = useServices();
  return (
    <>
      {!session.forwards?.length && <p className="gpuext-faint">No port of the box is forwarded.</p>}
      <ul className="gpuext-rows">
        {session.forwards?.map(({ port, local }) => (
          <li key={port}>
            <div>
              <p>Port {port}</p>
              <a href={`http://localhost:${local}`} target="_blank" rel="noreferrer">
                localhost:{local}
              </a>
            </div>
            <Button label={`Remove port ${port}`} onClick={() => actions.removePort(session, port)}>
              Remove
            </Button>
          </li>
        ))}
      </ul>
      <Button onClick={() => actions.forward(session)}>Forward a port…</Button>
    </>
  );
}

export function Logs({ session }: { session: Session }): React.ReactElement {
  const { store } = useServices();
  const fetched = useFetched(() => store.client.logs(session.id), String(useHub().fetchedAtMs));
  return (
    <Awaited fetched={fetched} doing="Reading the log">
      {(lines) => (
        <ol className="gpuext-log gpuext-scroll" tabIndex={0} aria-label="Log, newest first">
          {lines
            .slice(-LOG_LINES)
            .reverse()
            .map(({ time, text }, index) => (
              <li key={lines.length - index}>
                <time className="gpuext-faint">{new Date(time).toLocaleTimeString()}</time> {text}
              </li>
            ))}
        </ol>
      )}
    </Awaited>
  );
}
