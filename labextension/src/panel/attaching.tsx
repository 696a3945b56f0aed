import { duration } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { useNow } from "../context";
import type * as notebooks from "../notebooks";
import { Button } from "./parts";

const SHOWN = 6;

export function Attaching({ attaching }: { attaching: notebooks.Attaching }): React.ReactElement {
  const now = useNow();
  const stages = attaching.stages.slice(-SHOWN);
  return (
    <section className="gpuext-card gpuext-attaching" aria-label="Attaching">
      <header>
        <h3>Attaching {attaching.notebook}</h3>
        <Button onClick={() => attaching.cancel?.()} disabled={!attaching.cancel}>
          Cancel
        </Button>
      </header>
      <ol>
        {stages.map(({ text, sinceMs }, index) => (
          <li key={`${sinceMs} ${index}`}>
            {stages[index + 1] ? <span className="gpuext-done">✓</span> : <span className="gpuext-spinner" />}
            <span>{text}</span>
            <span className="gpuext-faint">{duration(((stages[index + 1]?.sinceMs ?? now) - sinceMs) / 1000)}</span>
          </li>
        ))}
      </ol>
    </section>
  );
}
