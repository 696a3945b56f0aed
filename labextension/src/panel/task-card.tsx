import { duration } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { useNow } from "../context";
import { Sentence } from "../dialogs";
import type { TaskView } from "../tasks";
import { Button } from "./parts";

const SHOWN = 6;

export function TaskCard({ task }: { task: TaskView }): React.ReactElement {
  const now = useNow();
  const stages = task.stages.slice(-SHOWN);
  return (
    <section className="gpuext-card gpuext-task" aria-label={task.title}>
      <header>
        <h3>{task.title}</h3>
        {!stages.length && <span className="gpuext-spinner" />}
      </header>
      <ol aria-live="polite">
        {stages.map(({ text, sinceMs }, index) => (
          <li key={`${sinceMs} ${index}`}>
            {stages[index + 1] ? <span className="gpuext-done">✓</span> : <span className="gpuext-spinner" />}
            <span>
              <Sentence text={text} />
            </span>
            <span className="gpuext-faint" aria-hidden>
              {duration(((stages[index + 1]?.sinceMs ?? now) - sinceMs) / 1000)}
            </span>
          </li>
        ))}
      </ol>
      <div className="gpuext-buttons">
        {Object.entries(task.buttons).map(([label, press]) => (
          <Button key={label} onClick={press}>
            {label}
          </Button>
        ))}
      </div>
    </section>
  );
}
