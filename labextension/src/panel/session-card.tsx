import {
  ago,
  boxPrice,
  checkpointDetail,
  checkpointTitle,
  counted,
  duration,
  hourly,
  machine,
} from "@jupyter-gpuext/hub-client";
import { restingText, secondsToSleep, stateText, usd } from "@jupyter-gpuext/hub-client";
import type { Session } from "@jupyter-gpuext/hub-client";
import type { NotebookPanel } from "@jupyterlab/notebook";
import * as React from "react";
import { serverRoot } from "../connection";
import { useHub, useNow, useServices, useValue } from "../context";
import { underRoot } from "../paths";
import { resumeOffer } from "../placement";
import type { Placement } from "../placement";
import { Button, Facts, Loading, Note, Section } from "./parts";
import { Checkpoints, Logs, Ports } from "./session-details";
import { BoxFiles, Conflicts, Trash } from "./session-files";
import { UsageGraphs } from "./usage-graphs";

const UNGUARDED = "Unguarded: with the laptop away, nothing releases this box.";

export function SessionCard({ session }: { session: Session }): React.ReactElement {
  const { actions, moves, notebooks } = useServices();
  const hub = useHub();
  const { current } = useValue(notebooks);
  const notebook = notebooks.panelOf(session);
  const placement = notebook && notebooks.placement(notebook);
  const { id, name, state, box_id: hasBox, offer, notebook: path, limit_reached: limit } = session;
  const isAtRest = state === "asleep" || state === "failed";
  const hasEnded = state === "ended";
  const isMoving = !isAtRest && !["ready", "busy", "ended"].includes(state);
  const place = offer ? [offer.provider, offer.region, offer.spot && "spot"] : [session.hardware];
  // No cell of a notebook that runs elsewhere would wake it.
  const isLeft = isAtRest && !limit && !!placement && placement.where !== "box";
  const standing = isLeft ? "No box." : (restingText(session) ?? place.filter(Boolean).join(" · "));
  const mayWake = isAtRest && !limit && !(placement && !placement.isInUse && resumeOffer(placement));
  return (
    <section className="gpuext-card" aria-label={`Session ${name}`} data-own={!!notebook && notebook === current}>
      <header>
        <h3 title={path ?? session.folder}>{name}</h3>
        <span className="gpuext-state">
          <span className="gpuext-dot" data-state={state} /> {stateText(session)}
        </span>
      </header>
      <p className="gpuext-line">
        <strong>{machine(session)}</strong>
        {hasBox && <strong>{boxPrice(session)}</strong>}
      </p>
      {limit ? <Note kind="warning" text={standing} /> : <p className="gpuext-faint">{standing}</p>}
      {isMoving && hub.progress[id] && <Loading text={hub.progress[id]} />}
      {session.problem && <Note kind="error" text={session.problem} />}
      {session.guard?.state === "unguarded" && <Note kind="warning" text={UNGUARDED} />}
      {session.hint && <Note kind="warning" text={session.hint} />}
      {notebook && placement && !isMoving && <WayBack notebook={notebook} placement={placement} />}
      {hasBox && session.usage && <UsageGraphs samples={hub.usage[id]?.length ? hub.usage[id] : [session.usage]} />}
      <SessionFacts session={session} />
      <div className="gpuext-buttons">
        {mayWake && (
          <Button kind="primary" onClick={() => actions.wake(session)}>
            Wake
          </Button>
        )}
        {hasBox && <Button onClick={() => actions.sleep(session)}>Sleep</Button>}
        {hasBox && <Button onClick={() => actions.checkpoint(session)}>Checkpoint</Button>}
        {hasBox && <Button onClick={() => actions.terminal(session)}>Terminal</Button>}
        {!hasEnded && (
          <Button kind={limit ? "primary" : undefined} onClick={() => actions.limits(session)}>
            {limit ? "Change limits" : "Limits"}
          </Button>
        )}
        {notebook && placement?.where === "box" && <Button onClick={() => moves.detach(notebook)}>Detach</Button>}
        {!notebook && path && underRoot(serverRoot(), path) && (
          <Button onClick={() => actions.open(path)}>Open notebook</Button>
        )}
        {(!hasEnded || hub.sessions?.includes(session)) && (
          <Button kind="grave" onClick={() => actions.down(session)}>
            Shut down
          </Button>
        )}
      </div>
      {!hasEnded && (
        <>
          <Section title="Checkpoints">
            <Checkpoints session={session} />
          </Section>
          <Section title="Files" badge={session.conflicts?.length}>
            <Conflicts session={session} />
          </Section>
        </>
      )}
      <Section title="The box's own files">
        <BoxFiles session={session} />
      </Section>
      <Section title="Trash">
        <Trash session={session} />
      </Section>
      {!hasEnded && (
        <Section title="Ports" badge={session.forwards?.length}>
          <Ports session={session} />
        </Section>
      )}
      <Section title="Log">
        <Logs session={session} />
      </Section>
    </section>
  );
}

/** Where the notebook's cells run, if not in this session as they left it, and what Resume would bring back. */
function WayBack({
  notebook,
  placement,
}: {
  notebook: NotebookPanel;
  placement: Placement;
}): React.ReactElement | null {
  const { moves } = useServices();
  const isMoving = useValue(moves).includes(notebook);
  const offer = resumeOffer(placement);
  const saved = offer?.saved;
  const isNowhere = placement.where === "nowhere";
  if (isMoving || (!offer && !isNowhere)) return null;
  return (
    <div className="gpuext-note" data-kind={isNowhere ? "warning" : "info"} role="group" aria-label="Way back">
      <p>{whereCellsRun(placement)}</p>
      {saved && (
        <div className="gpuext-faint" title={saved.variables.join(", ")}>
          <p className="gpuext-clipped">{checkpointTitle(saved)}</p>
          <p>{checkpointDetail(saved, Date.now())}</p>
        </div>
      )}
      <div className="gpuext-buttons">
        {offer && (
          <Button kind="primary" onClick={() => moves.resume(notebook)}>
            Resume
          </Button>
        )}
        {isNowhere && <Button onClick={() => moves.useLaptop(notebook, placement.session)}>Use the laptop</Button>}
      </div>
    </div>
  );
}

function whereCellsRun({ where, session, isInUse }: Placement): string {
  if (isInUse) return "The variables from before the kernel's restart are saved.";
  if (where === "laptop") return "This notebook's cells run on the laptop.";
  if (where === "nowhere") {
    return session?.state === "ended"
      ? "The next cell has nowhere to run."
      : "Another kernel has taken this session over.";
  }
  if (session?.state === "busy") return "The kernel is new, and a cell from before still runs on the box.";
  return "The kernel is new. Its next cell runs in this session, without the variables from before.";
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
          checkpoint &&
            session.state !== "ended" &&
            `${ago(checkpoint.created, now)}, ${counted(checkpoint.variables.length, "variable")}`,
        ],
        ["At risk", session.at_risk.join("; ") || (session.box_id && "nothing")],
        ["Never ran", session.not_run?.join("; ")],
        ["Run", session.run],
        ["Kept disks", disks.join("; ")],
      ]}
    />
  );
}
