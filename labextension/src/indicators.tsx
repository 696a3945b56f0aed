import { boxPrice, hourly, machine, stateText, totalPerHour } from "@jupyter-gpuext/hub-client";
import type { NotebookPanel } from "@jupyterlab/notebook";
import * as React from "react";
import { useHub, useServices, useValue } from "./context";
import { gpuIcon } from "./icon";
import { resumeOffer } from "./placement";
import type { Placement } from "./placement";

export function WhereCellsRun({ panel }: { panel: NotebookPanel }): React.ReactElement {
  const { notebooks, show } = useServices();
  useHub();
  useValue(notebooks);
  const placement = notebooks.placement(panel);
  const { where, session } = placement;
  const hasCard = where !== "laptop" || !!resumeOffer(placement);
  const [text, title] = describe(placement);
  return (
    <button className="gpuext-where" title={title} onClick={() => show(hasCard ? "Sessions" : "Offers")}>
      {session && where !== "laptop" ? (
        <span className="gpuext-dot" data-state={where === "nowhere" ? "failed" : session.state} />
      ) : (
        <gpuIcon.react tag="span" />
      )}
      {text}
    </button>
  );
}

function describe({ where, session }: Placement): [text: string, title: string] {
  if (where === "nowhere") {
    const text = !session || session.state === "ended" ? "Shut down" : "Taken over";
    return [text, "The next cell will not run. Resume the session, or use the laptop"];
  }
  if (where === "unknown") return ["Asking the kernel…", "Where the next cell runs is not known yet"];
  if (where === "box" && session) {
    const isAwake = session.state === "ready" || session.state === "busy";
    return [
      `${machine(session)} · ${isAwake ? boxPrice(session) : stateText(session)}`,
      `Cells run in the GPU session ${session.name}`,
    ];
  }
  if (session?.box_id) return ["Laptop · box still up", `Cells run on this machine, and ${session.name} has a box`];
  return ["Laptop", "Cells run on this machine. Choose a GPU"];
}

export function TotalPerHour(): React.ReactElement | null {
  const { show } = useServices();
  const { sessions, error } = useHub();
  if (!sessions?.length) return null;
  const total = totalPerHour(sessions);
  const isInDoubt = !!error || sessions.some((session) => session.unreleased?.length);
  const title = isInDoubt ? "More may be billed than this. Look at the GPU sessions" : "What all GPU sessions cost now";
  return (
    <button className="gpuext-total" title={title} data-doubt={isInDoubt} onClick={() => show("Sessions")}>
      <gpuIcon.react tag="span" />
      {(total ? hourly(total) : "$0.00/h") + (isInDoubt ? " ?" : "")}
    </button>
  );
}
