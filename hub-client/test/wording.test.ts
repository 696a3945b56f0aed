import { expect, test } from "vitest";
import { checkpointDetail, checkpointTitle, consentLabel, Declined, inPlainWords, magicOutcome } from "../src/index.js";
import { newsText, originalOf, restingText, resumable, stateText } from "../src/index.js";
import type { Checkpoint, HubEvent, Outcome, Session } from "../src/index.js";

const saved = (more: Partial<Checkpoint>) =>
  ({ variables: ["x", "y"], cell_count: null, cell_line: null, bytes: 2000, safe: true, ...more }) as Checkpoint;

test("a checkpoint is named by its cell, and shows its time", () => {
  const all = [{ cell_count: 3, cell_line: "x = 1 …" }, { loop: "step 7" }, {}, { variables: [] }].map(saved);
  expect(all.map(checkpointTitle)).toEqual(["[3] x = 1 …", "In a cell, at step 7", "x, y", "No variables"]);
  const made = new Date(2027, 0, 5, 9, 41, 7);
  const detail = (hoursLater: number) =>
    checkpointDetail(saved({ created: made.toISOString() }), made.getTime() + hoursLater * 3_600_000);
  expect(detail(1)).toMatch(/^0?9.41.07.* · 2 variables · 2.0 kB$/);
  expect(detail(24)).toMatch(/5.*9.41.07/);
});

test("a session at its limit does not promise a box", () => {
  const asleep = { name: "a", state: "asleep", limit_reached: null } as Session;
  const spent = { ...asleep, limit_reached: "The session has spent its --budget of 5 USD." };
  expect([stateText(asleep), restingText(asleep)]).toEqual(["asleep", "No box. The next cell gets one."]);
  expect(stateText(spent)).toBe("at its limit");
  expect(restingText(spent)).toBe("The session has spent its budget of 5 USD. No cell runs until that is raised.");
  expect(restingText({ ...asleep, state: "starting" })).toBeNull();
  const news = { news: "near_limit", text: "80% of the --max-time of 1h is used. Raise it with `set --max-time`." };
  expect(newsText(news as HubEvent, asleep)).toBe("a: 80% of the time limit of 1h is used.");
  expect(inPlainWords("See `set --budget`, --image and a--idle.")).toBe("See `set --budget`, --image and a--idle.");
});

test("Resume is offered for variables that the kernel does not have", () => {
  const [checkpoint, earlier, empty] = [saved({ id: "now" }), saved({ id: "old" }), saved({ variables: [] })];
  const found = (session: object, isInUse: boolean) => resumable(session as Session, isInUse)?.id;
  expect([found({ checkpoint, earlier }, false), found({ checkpoint, earlier }, true)]).toEqual(["now", "old"]);
  expect(found({ checkpoint: empty, earlier }, false)).toBe("old");
  expect([found({ checkpoint }, true), found({ checkpoint: empty }, false)]).toEqual([undefined, undefined]);
});

test("only a plan that rents says Rent", () => {
  const plans = [[{ session: null }], [{ session: "train" }], []].map((offers) => ({ offers }) as Outcome);
  expect(plans.map(consentLabel)).toEqual(["Rent", "Share", null]);
});

test("an answer of No is no failure", () => {
  const printed = (...steps: object[]) =>
    JSON.stringify({ error: { code: "needs_consent", message: "No.", hint: { text: "Add --yes.", steps } } }, null, 2);
  expect(() => magicOutcome(printed())).toThrow(Declined);
  expect(() => magicOutcome(printed({ label: "Ask again" }))).toThrow("No. Add --yes.");
});

test("a conflict copy names its original", () => {
  const copies = ["a.conflict-b1.txt", "b.conflict-b1-2", "x.conflict-d/c.conflict-b1.tar.gz"];
  expect(copies.map(originalOf)).toEqual(["a.txt", "b", "x.conflict-d/c.tar.gz"]);
});
