import { ago, counted, duration, boxPrice, hourly, machine, secondsToSleep, usd } from "@jupyter-gpuext/hub-client";
import type { Session } from "@jupyter-gpuext/hub-client";
import type { NotebookPanel } from "@jupyterlab/notebook";
import * as React from "react";
import { useHub, useNow, useServices } from "../context";
import { Button, Facts, Loading, Note, Section } from "./parts";
import { Checkpoints, Files, Logs, Ports } from "./session-details";
import { UsageGraphs } from "./usage-graphs";

const UNGUARDED = "Unguarded: with the laptop away, nothing releases this box.";

interface Props {
  session: Session;
  /** The current one, if this is its session. */
  notebook: NotebookPanel | null;
}

export function SessionCard({ session, notebook }: Props): React.ReactElement {
  const { actions, notebooks } = useServices();
  const hub = useHub();
  const { id, name, state, box_id: hasBox, offer } = session;
  const isAtRest = state === "asleep" || state === "failed";
  const isMoving = !isAtRest && !["ready", "busy", "ended"].includes(state);
  const place = offer ? [offer.provider, offer.region, offer.spot && "spot"] : [session.hardware];
  return (
    <section className="gpuext-card" aria-label={`Session ${name}`} data-own={!!notebook}>
      <header>
        <h3 title={session.notebook ?? session.folder}>{name}</h3>
        <span className="gpuext-state">
          <span className="gpuext-dot" data-state={state} /> {state}
        </span>
      </header>
      <p className="gpuext-line">
        <strong>{machine(session)}</strong>
        {hasBox && <strong>{boxPrice(session)}</strong>}
      </p>
      <p className="gpuext-faint">{isAtRest ? "No box. The next cell gets one." : place.filter(Boolean).join(" · ")}</p>
      {isMoving && hub.progress[id] && <Loading text={hub.progress[id]} />}
      {session.problem && <Note kind="error" text={session.problem} />}
      {session.guard?.state === "unguarded" && <Note kind="warning" text={UNGUARDED} />}
      {session.hint && <Note kind="warning" text={session.hint} />}
      {hasBox && session.usage && <UsageGraphs samples={hub.usage[id]?.length ? hub.usage[id] : [session.usage]} />}
      <SessionFacts session={session} />
      <div className="gpuext-buttons">
        {isAtRest && (
          <Button kind="primary" onClick={() => actions.wake(session)}>
            Wake
          </Button>
        )}
        {hasBox && <Button onClick={() => actions.sleep(session)}>Sleep</Button>}
        {hasBox && <Button onClick={() => actions.checkpoint(session)}>Checkpoint</Button>}
        {hasBox && <Button onClick={() => actions.terminal(session)}>Terminal</Button>}
        {state !== "ended" && <Button onClick={() => actions.limits(session)}>Limits</Button>}
        {notebook && <Button onClick={() => notebooks.detach(notebook)}>Detach</Button>}
        <Button kind="grave" onClick={() => actions.down(session)}>
          Shut down
        </Button>
      </div>
      <Section title="Checkpoints">
        <Checkpoints session={session} />
      </Section>
      <Section title="Files" badge={session.conflicts?.length}>
        <Files session={session} />
      </Section>
      <Section title="Ports" badge={session.forwards?.length}>
        <Ports session={session} />
      </Section>
      <Section title="Log">
        <Logs session={session} />
      </Section>
    </section>
  );
}

function SessionFacts({ session }: { session: Session }): React.ReactElement {
  const hub = useHub();
  const now = useNow();
  const { cost, budget, checkpoint } = session;
  const left = secondsToSleep(session, hub, now);
  const idle = session.idle_seconds === null ? "never" : `after ${duration(session.idle_seconds)} idle`;
  const disks = (session.stopped ?? []).map((box) => `${box.box_id}, ${hourly(box.price_per_hour)}`);
  const spent = (
    <>
      {usd(cost)} {budget !== null && `of ${usd(budget)}`}
      {!!budget && <meter aria-label="Budget used" value={cost} max={budget} high={0.8 * budget} />}
    </>
  );
  return (
    <Facts
      facts={[
        ["Shared with", session.shared_with?.join(", ")],
        ["Cost so far", spent],
        ["Sleeps", session.box_id && (left === null ? idle : `in ${duration(left)}`)],
        [
          "Checkpoint",
          checkpoint && `${ago(checkpoint.created, now)}, ${counted(checkpoint.variables.length, "variable")}`,
        ],
        ["At risk", session.at_risk.join("; ") || (session.box_id && "nothing")],
        ["Never ran", session.not_run?.join("; ")],
        ["Run", session.run],
        ["Kept disks", disks.join("; ")],
      ]}
    />
  );
}
