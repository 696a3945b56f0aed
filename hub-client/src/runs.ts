import type { CellRun } from "./types.js";

/** As a notebook file keeps it. */
export type Output = { output_type: string } & Record<string, unknown>;

/** The last run of one cell, with its parts joined. */
export interface Run {
  /** The id of the editor's request, and those of its parts. */
  request: string;
  ids: string[];
  cellId: string;
  code: string;
  sourceCrc: number;
  queuedAtMs: number;
  isSettled: boolean;
  state: CellRun["state"];
  count: number | null;
  outputs: Output[];
}

const OF_DETACHED_RUN = /^run-\d+$/;
const CRC_POLYNOMIAL = 0xedb88320;

export function isUnfinished({ state }: Pick<Run, "state">): boolean {
  return state === "waiting" || state === "running";
}

/** Of the UTF-16-LE bytes, as the hub's. Browsers offer no digest to a page that is served over plain HTTP. */
export function sourceCrc(source: string): number {
  let crc = ~0;
  for (let index = 0; index < source.length; index++) {
    crc ^= source.charCodeAt(index);
    for (let bit = 0; bit < 16; bit++) crc = (crc >>> 1) ^ (crc & 1 ? CRC_POLYNOMIAL : 0);
  }
  return ~crc >>> 0;
}

/** `kept` is in the order in which they were queued, and so is the result. */
export function lastRuns(kept: Iterable<CellRun>): Run[] {
  const runs = new Map<string, Run>();
  for (const part of kept) {
    if (!part.cell_id || OF_DETACHED_RUN.test(part.cell_id)) continue;
    const last = runs.get(part.cell_id);
    const before = last?.request === requestOf(part.id) ? last : undefined;
    runs.delete(part.cell_id);
    runs.set(part.cell_id, {
      request: requestOf(part.id),
      ids: [...(before?.ids ?? []), part.id],
      cellId: part.cell_id,
      code: part.code,
      sourceCrc: part.source_crc,
      queuedAtMs: before?.queuedAtMs ?? part.queued_at * 1000,
      isSettled: part.is_settled,
      state: part.state,
      count: part.count,
      outputs: [...(before?.outputs ?? []), ...(part.outputs as unknown as Output[]).filter(isWellFormed)],
    });
  }
  return [...runs.values()];
}

/** Whatever the order of their keys. */
export function isSameOutput(one: unknown, other: unknown): boolean {
  if (typeof one !== "object" || typeof other !== "object" || !one || !other) return one === other;
  const fields = Object.entries(one);
  return (
    fields.length === Object.keys(other).length &&
    fields.every(([name, value]) => isSameOutput(value, (other as Record<string, unknown>)[name]))
  );
}

function requestOf(part: string): string {
  return part.replace(/-[0-9a-f]{8}$/, "");
}

/** A box may have sent anything, and one such output would make the notebook's file invalid. */
function isWellFormed(output: Output): boolean {
  const isText = (value: unknown) => typeof value === "string";
  const isBundle = (value: unknown) => typeof value === "object" && !!value && !Array.isArray(value);
  const { output_type: type, traceback } = output;
  if (type === "stream") return isText(output.name) && isText(output.text);
  if (type === "error")
    return Array.isArray(traceback) && [output.ename, output.evalue].concat(traceback).every(isText);
  return isBundle(output.data) && isBundle(output.metadata);
}
