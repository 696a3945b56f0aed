import { afterEach, expect, test, vi } from "vitest";
import { ANY_OFFER, arrange, cautions, duration, HubClient, HubStore } from "../src/index.js";
import {
  askPlace,
  followingHints,
  HubError,
  magicLine,
  magicOutcome,
  offersRequest,
  priceConsent,
  usd,
} from "../src/index.js";
import type { HubEvent, Offer, OpenEvents, Outcome, Step } from "../src/index.js";

afterEach(() => vi.useRealTimers());

function streamed(...pieces: Uint8Array[]) {
  const body = new ReadableStream({
    start(controller) {
      pieces.forEach((piece) => controller.enqueue(piece));
      controller.close();
    },
  });
  return new HubClient(async () => new Response(body));
}

test("an action's lines may be cut anywhere, also inside a character", async () => {
  const data = new TextEncoder().encode('{"type":"progress","text":"é"}\n{"outcome":{"message":"Done."}}\n');
  for (let cut = 1; cut < data.length; cut++) {
    const events: HubEvent[] = [];
    const client = streamed(data.slice(0, cut), data.slice(cut));
    const outcome = await client.act("a", "sleep", {}, { onEvent: (event) => events.push(event) });
    expect([events.map((event) => event.text), outcome.message]).toEqual([["é"], "Done."]);
  }
});

test("a failure carries the hub's words, and a stream that breaks off is one", async () => {
  const error = { code: "not_found", message: "No such.", hint: { text: "Attach first.", steps: [] } };
  const refusing = new HubClient(async () => Response.json(error, { status: 404 }));
  await expect(refusing.logs("a")).rejects.toMatchObject({ code: "not_found", message: "No such. Attach first." });
  await expect(streamed().act("a", "down")).rejects.toThrow("in the middle of this");
});

test("the store fetches everything anew after a lost stream", async () => {
  vi.useFakeTimers();
  const streams: Parameters<OpenEvents>[0][] = [];
  let names: string[] | null = ["one"];
  const client = { sessions: async () => names?.map((id) => ({ id })) ?? Promise.reject(new Error("Away.")) };
  const store = new HubStore(client as unknown as HubClient, (on) => (streams.push(on), () => {}));
  store.start();
  streams[0].event({ type: "prompt", prompt: { id: "p" } } as HubEvent);
  await vi.advanceTimersByTimeAsync(0);
  names = null;
  streams[0].end();
  await vi.advanceTimersByTimeAsync(250);
  expect(store.state).toMatchObject({ sessions: [{ id: "one" }], error: "Away." });
  names = ["two"];
  streams[1].open();
  await vi.advanceTimersByTimeAsync(100);
  expect(store.state).toMatchObject({ sessions: [{ id: "two" }], error: null, prompts: [] });
});

test("offers are filtered and sorted, with those that do not say last", () => {
  const offer = (id: string, price_per_hour: number, more = {}) => ({
    id,
    price_per_hour,
    gpu_count: 1,
    handicap: 1,
    ...more,
  });
  const offers = [
    offer("plain", 2),
    offer("fast", 3, { tflops: 900 }),
    offer("spot", 1, { spot: true, tflops: 100 }),
    offer("eight", 9, { gpu_count: 8 }),
  ] as Offer[];
  const ids = (change: object, order: "price" | "speed") =>
    arrange(offers, { ...ANY_OFFER, ...change }, order).map((one) => one.id);
  expect(ids({}, "price")).toEqual(["plain", "fast"]);
  expect(ids({ spot: true }, "speed")).toEqual(["fast", "spot", "plain"]);
  expect(ids({ spot: true, maxPrice: "2" }, "price")).toEqual(["spot", "plain"]);
  expect(offersRequest({ ...ANY_OFFER, gpu: " RTX 4090", count: 2 }).gpu).toBe("RTX 4090:2");
});

test("an offer with a risk is marked, and is ranked with the hub's handicap", () => {
  const offers = [
    { id: "risky", price_per_hour: 1, gpu_count: 1, guarded: false, keeps_work: false, handicap: 1.1 },
    { id: "safe", price_per_hour: 1.05, gpu_count: 1, guarded: true, keeps_work: true, handicap: 1 },
    { id: "dear", price_per_hour: 1.2, gpu_count: 1, guarded: null, keeps_work: null, handicap: 1 },
  ] as Offer[];
  expect(arrange(offers, ANY_OFFER, "price").map((one) => one.id)).toEqual(["safe", "risky", "dear"]);
  expect(offers.map((one) => cautions(one).map(({ mark }) => mark))).toEqual([["unguarded", "keeps no work"], [], []]);
});

test("a box that is up comes first, whatever the order and the filter", () => {
  const offers = [
    { id: "fast", price_per_hour: 1, tflops: 900, gpu_count: 1, handicap: 1 },
    { id: "with:train", session: "train", price_per_hour: 2, tflops: 300, spot: true, gpu_count: 1, handicap: 1 },
  ] as Offer[];
  for (const order of ["price", "speed"] as const)
    expect(arrange(offers, ANY_OFFER, order).map((one) => one.id)).toEqual(["with:train", "fast"]);
});

test("nothing that IPython would run gets into a magic line", () => {
  expect(magicLine("attach", "RTX 4090", "--spot")).toBe('%gpu attach "RTX 4090" --spot --json');
  for (const word of ["{print(1)}", "$x", "a\nprint(1)", 'a" --yes "', "a\u2028b"]) {
    expect(() => magicLine("attach", word)).toThrow("cannot hold");
  }
});

test("amounts and times read as people write them", () => {
  expect([0, 0.001, 1.5].map(usd)).toEqual(["$0.00", "<$0.01", "$1.50"]);
  expect([0, 59.6, 90, 3600, 5400].map(duration)).toEqual(["0s", "1m", "1m 30s", "1h", "1h 30m"]);
});

test("a stream that never opens is tried ever less often, and a failed fetch is tried again", async () => {
  vi.useFakeTimers();
  const sessions = vi.fn(async () => []);
  const client = { sessions } as unknown as HubClient;
  const blocked = new HubStore(client, (on) => (setTimeout(on.end), () => {}));
  blocked.start();
  await vi.advanceTimersByTimeAsync(60_000);
  blocked.dispose();
  expect(sessions.mock.calls.length).toBeLessThan(15);

  sessions.mockRejectedValueOnce(new Error("Away."));
  const store = new HubStore(client, () => () => {});
  store.start();
  await vi.advanceTimersByTimeAsync(10_000);
  expect(store.state).toMatchObject({ sessions: [], error: null });
});

test("a price that has changed while its question was open is shown again", async () => {
  vi.useFakeTimers();
  const prices = [1, 2, 2];
  const shown: string[] = [];
  const dryRun = async () => {
    const price_per_hour = prices.shift();
    return { message: `At ${price_per_hour}.`, offers: [{ id: "o", price_per_hour }] } as Outcome;
  };
  const checkPrice = priceConsent(dryRun, async ({ message }) => (vi.advanceTimersByTime(61_000), shown.push(message)));
  await checkPrice();
  await checkPrice();
  expect([shown, prices]).toEqual([["At 1.", "At 2."], []]);
});

test("a hint's steps are offered if the editor can take them, and no button agrees to every question", async () => {
  const failure = (...steps: Partial<Step>[]) =>
    new HubError({ message: "No.", hint: { text: "Add a flag.", steps: steps as Step[] } });
  const errors = [
    failure({ label: "Ask again", flag: "yes" }),
    failure({ label: "Help", verb: "help" }, { label: "Add a key", verb: "login", argument: "vast" }),
    failure({ label: "Resume", flag: "resume" }),
    failure({ label: "Help", verb: "help" }),
  ];
  const attempt = vi.fn<(flags: string[]) => Promise<void>>(() => Promise.reject(errors.shift()));
  const choose = vi.fn(async (_: string, labels: string[]) => labels[0]);
  const login = vi.fn();
  await expect(followingHints(attempt, { choose, verbs: { login } })).rejects.toThrow("No. Add a flag.");
  expect(choose.mock.calls).toEqual(["Ask again", "Add a key", "Resume"].map((label) => ["No.", [label]]));
  expect(attempt.mock.calls.flat()).toEqual([[], [], [], ["resume"]]);
  expect(login.mock.calls).toMatchObject([[{ argument: "vast" }]]);
});

test("what a magic line printed is read as data, whatever follows it", () => {
  const printed = (document: object) => `${JSON.stringify(document, null, 2)}\n`;
  const outcome = { message: "Attached.", session: { name: "}" }, warnings: [] };
  expect(magicOutcome(printed(outcome) + printed({ error: { message: "From a cell." } }))).toEqual(outcome);
  expect(() => magicOutcome(printed({ error: { code: "usage", message: "No." } }), "No.")).toThrow(HubError);
  expect(() => magicOutcome("", "Unbekannt.")).toThrow(/Install or upgrade jupyter-gpuext.*Unbekannt/s);
});

test("a place is asked for its address, and a cluster for its GPUs too", async () => {
  const typing =
    (...answers: (string | null)[]) =>
    () =>
      Promise.resolve(answers.shift());
  expect(await askPlace("ssh", typing(" ssh me@lab "))).toEqual({ target: "ssh://me@lab" });
  expect(await askPlace("slurm", typing("slurm://lab/gpu", "a100:2"))).toEqual({
    target: "slurm://lab/gpu",
    gpus: "a100:2",
  });
  expect(await askPlace("k8s", typing("", ""))).toEqual({ target: "k8s://" });
  expect(await askPlace("slurm", typing(""))).toBeNull();
  expect(await askPlace("k8s", typing("prod", null))).toBeNull();
});
