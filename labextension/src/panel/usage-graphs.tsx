import { KEPT_SAMPLES, memory } from "@jupyter-gpuext/hub-client";
import type { Usage } from "@jupyter-gpuext/hub-client";
import * as React from "react";

const FEWEST_STEPS = 12;

function sum(usage: Usage, field: keyof Usage["gpus"][number]): number {
  return usage.gpus.reduce((total, gpu) => total + (gpu[field] ?? 0), 0);
}

/** The GPUs' figures together, or the processor's on a box that has none. */
function figures(usage: Usage): { percent: number; used: number; total: number } {
  if (!usage.gpus.length) return { percent: usage.cpu_percent, used: usage.memory_used, total: usage.memory_total };
  const percent = sum(usage, "percent") / usage.gpus.length;
  return { percent, used: sum(usage, "memory_used"), total: sum(usage, "memory_total") };
}

export function UsageGraphs({ samples }: { samples: readonly Usage[] }): React.ReactElement {
  const all = samples.map(figures);
  const { percent, used, total } = all.at(-1)!;
  const kind = samples.at(-1)?.gpus.length ? "GPU" : "CPU";
  return (
    <div className="gpuext-graphs">
      <Graph name={`${kind} use`} now={`${percent.toFixed(0)}%`} shares={all.map((one) => one.percent / 100)} />
      <Graph
        name="Memory"
        now={memory(used)}
        of={memory(total)}
        shares={all.map((one) => one.used / (one.total || 1))}
      />
    </div>
  );
}

function Graph({
  name,
  now,
  of,
  shares,
}: {
  name: string;
  now: string;
  of?: string;
  shares: number[];
}): React.ReactElement {
  const shown = [shares[0] ?? 0, ...shares];
  const width = Math.min(Math.max(shares.length, FEWEST_STEPS), KEPT_SAMPLES);
  const start = width - shares.length;
  const line = shown.map((share, index) => `${start + index},${(1 - Math.min(share, 1)).toFixed(3)}`).join(" ");
  const label = `${name}: ${now}${of ? ` of ${of}` : ""}`;
  return (
    <figure title={label}>
      <figcaption className="gpuext-line">
        <span className="gpuext-faint">{name}</span> <span>{now}</span>
      </figcaption>
      <svg viewBox={`0 -0.04 ${width} 1.08`} preserveAspectRatio="none" role="img" aria-label={label}>
        <polygon points={`${start},1.04 ${line} ${width},1.04`} />
        <polyline points={line} />
      </svg>
    </figure>
  );
}
