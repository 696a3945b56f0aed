import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { MissedOutput } from "../src/missed.js";
import { isUnfinished, sourceCrc } from "../src/runs.js";
import type { Output, Run } from "../src/runs.js";

const QUEUED_AT = 100;
const printed = (text: string) => ({ output_type: "stream", name: "stdout", text });

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

function run(cell: string, more: object = {}) {
  const about = { code: cell, source_crc: sourceCrc(cell), queued_at: QUEUED_AT, is_settled: false };
  return { id: `of-${cell}`, cell_id: cell, count: 1, state: "ok", outputs: [printed(cell)], ...about, ...more };
}

/** Each cell's id is its source at first. */
function opened(names: string[], runs: ReturnType<typeof run>[], savedAt = 0) {
  const cells = names.map((id) => {
    const cell = {
      id,
      text: id,
      number: null as number | null,
      outputs: [] as Output[],
      isRunning: false,
      source: () => cell.text,
      count: () => cell.number,
      hasOutputs: () => cell.outputs.length > 0,
      letGo: () => (cell.isRunning = false),
      show: (shown: Run) =>
        Object.assign(cell, { outputs: shown.outputs, number: shown.count, isRunning: isUnfinished(shown) }),
    };
    return cell;
  });
  const settled: string[] = [];
  const client = {
    output: vi.fn(async () => ({ runs: structuredClone(runs), ids: runs.map(({ id }) => id), version: 1 })),
    seen: async (_: string, request: { settled: string[] }) => settled.push(...request.settled),
  };
  const warn = vi.fn();
  const missed = new MissedOutput(client as never, { savedAtMs: 1000 * savedAt, cells: () => cells, warn });
  const texts = () => cells.map((cell) => cell.outputs.map((output) => output.text).join("+"));
  return { cells, settled, client, warn, missed, texts };
}

const aMoment = () => vi.advanceTimersByTimeAsync(1000);

test("the digest is the hub's", () => {
  expect(sourceCrc("é😀\ud800")).toBe(4156785428);
});

test("the last run wins, with all its parts, and without what is malformed", async () => {
  const parts = ["x-0000000a", "x-0000000b"].map((id) => run("a", { id, outputs: [printed(id.at(-1)!)] }));
  const malformed = run("b", { outputs: [{ output_type: "display_data", data: 1 }, printed("b")] });
  const settled = [run("c", { id: "old" }), run("c", { is_settled: true })];
  const { missed, texts } = opened(["a", "b", "c"], [run("a"), ...parts, malformed, ...settled]);
  await missed.use("s");
  expect(texts()).toEqual(["a+b", "b", ""]);
});

test("an edited cell gets nothing and is named, and one with a new id is found by its source", async () => {
  const { missed, cells, texts, warn } = opened(["a", "b"], [run("a"), run("b", { cell_id: "before" })]);
  cells[0].text = "edited";
  await missed.use("s");
  expect([texts(), warn.mock.calls]).toEqual([["", "b"], [[expect.stringContaining("Output of 1 cell is left out")]]]);
});

test.each([
  [QUEUED_AT - 1, ["a", "b"]],
  [QUEUED_AT + 1, ["", "b"]],
])("a cell with a count is replaced only if the file is older than the run", async (savedAt, expected) => {
  const { missed, cells, texts } = opened(["a", "b"], [run("a"), run("b")], savedAt);
  cells[0].number = 1;
  await missed.use("s");
  expect(texts()).toEqual(expected);
});

test("a cell that the page executes is left alone until its kernel is gone", async () => {
  const runs = [run("a", { state: "running" })];
  const { missed, cells, texts, client } = opened(["a"], runs);
  missed.asked("a", "of-a");
  await missed.use("s");
  await aMoment();
  expect([texts(), missed.isFollowing, client.output.mock.calls.length]).toEqual([[""], false, 1]);
  missed.cut();
  await aMoment();
  expect([texts(), cells[0].isRunning, missed.isFollowing]).toEqual([["a"], true, true]);
  cells[0].text = "edited";
  runs[0].outputs = [printed("more")];
  await aMoment();
  expect([texts(), cells[0].isRunning]).toEqual([["a"], false]);
});

test("a newer run overtakes it, but not one that was called off", async () => {
  const { missed, cells, texts, settled } = opened(["a", "b"], [run("a"), run("b")]);
  await missed.use("s");
  for (const cell of cells) {
    Object.assign(cell, { outputs: [], number: null });
    missed.asked(cell.id, `new-${cell.id}`);
  }
  missed.ended("new-a", false);
  missed.ended("new-b", true);
  await aMoment();
  expect([texts(), settled]).toEqual([
    ["", "b"],
    ["of-a", "new-b"],
  ]);
});

test("a run is settled once it is cleared or saved, but not while it runs", async () => {
  const { missed, cells, settled } = opened(["a", "b", "c"], [run("a"), run("b"), run("c", { state: "running" })]);
  await missed.use("s");
  await aMoment();
  Object.assign(cells[0], { outputs: [], number: null });
  const noteSaved = missed.saving();
  await aMoment();
  expect(settled).toEqual(["of-a"]);
  noteSaved();
  await aMoment();
  expect(settled).toEqual(["of-a", "of-b"]);
});
