import { ANY_OFFER, Declined, HubError } from "@jupyter-gpuext/hub-client";
import { EventEmitter } from "node:events";
import { realpathSync } from "node:fs";
import { expect, test, vi } from "vitest";
import { attachWithConsent } from "../src/attach.js";
import { CellSocket } from "../src/cell-socket.js";
import { decode, encode } from "../src/frames.js";
import { kernelOf, runMagic } from "../src/jupyter.js";
import { announceNews } from "../src/news.js";
import { findOffers } from "../src/offer-pick.js";
import { NotInstalled, startProgram } from "../src/program.js";
import { pathOnBox } from "../src/scripts.js";
import { Sessions } from "../src/sessions.js";
import { statusText } from "../src/status.js";
import { Ties } from "../src/ties.js";
import { plain, Ui } from "../src/ui.js";

/** As much of the `vscode` API as these parts use. Each modal question gets the next of `answers`. */
function editor({ answers = [] as (string | undefined)[], extensions = {} as Record<string, object> } = {}) {
  const shown: string[] = [];
  const show = async (text: string, options?: { detail?: string }, ...labels: string[]) => {
    shown.push([text, options?.detail].filter(Boolean).join(" "));
    return labels.length || typeof options === "string" ? answers.shift() : undefined;
  };
  const vscode = {
    ProgressLocation: {},
    CancellationTokenSource: class {
      dispose() {}
    },
    commands: { executeCommand: vi.fn() },
    extensions: { getExtension: (id: string) => extensions[id] },
    workspace: { getConfiguration: () => ({ get: (_: string, otherwise: unknown) => otherwise }) },
    window: {
      showWarningMessage: show,
      showInformationMessage: show,
      withProgress: (_: object, work: (...parts: object[]) => unknown) =>
        work({ report() {} }, { onCancellationRequested() {} }),
    },
  };
  return { vscode, api: vscode as never, shown, ui: new Ui(vscode as never, {} as never) };
}

const said = (message: string) => ({ message, warnings: [] });
const python = {
  "ms-python.python": {
    activate: () => ({ environments: { getActiveEnvironmentPath: () => ({ path: "/env/python" }) } }),
  },
};

test("the selected Python comes first, then the PATH, and another release is named", async () => {
  const { api } = editor({ extensions: python });
  const started = (api_version: number) => ({
    status: 0,
    stdout: JSON.stringify({ api_version, version: "9.0" }),
    stderr: "",
  });
  const lacking = { status: 1, stdout: "", stderr: "No module named jupyter_gpuext" };
  expect((await startProgram(api, async () => started(1))).command).toEqual(["/env/python", "-m", "jupyter_gpuext"]);
  expect((await startProgram(api, async ([one]) => (one === "gpuext" ? started(1) : lacking))).command).toEqual([
    "gpuext",
  ]);
  const failed = { status: 1, stdout: JSON.stringify({ error: { message: "The disk is full." } }), stderr: "" };
  await expect(startProgram(api, async () => failed)).rejects.toThrow(/^The disk is full.$/);
  await expect(startProgram(api, async () => started(2))).rejects.toThrow(/9\.0 .* Update this extension/);
  await expect(startProgram(api, async () => ({ ...lacking, status: null }))).rejects.toBeInstanceOf(NotInstalled);
});

test("nothing is rented before the user has agreed to the price", async () => {
  const { ui, shown } = editor({ answers: [undefined, "Rent", "Resume"] });
  const flags: unknown[] = [];
  const hint = { text: "", steps: [{ label: "Resume", verb: null, argument: null, flag: "resume" }] };
  const { hintHandlers } = new Sessions(ui, {} as never);
  const attempt = async ([flag]: string[]) => {
    flags.push(flag);
    if (!flag) throw new HubError({ code: "session_in_use", message: "In use.", hint });
    return { ...said("At 0.55 USD an hour."), offers: [{ id: "o" }] } as never;
  };
  await expect(attachWithConsent(ui, hintHandlers, "n", true, attempt)).rejects.toBeInstanceOf(Declined);
  expect([flags, shown]).toEqual([["dry_run"], ["Rent a GPU for n? At 0.55 USD an hour."]]);
  await attachWithConsent(ui, hintHandlers, "n", true, attempt);
  expect(flags).toEqual(["dry_run", "dry_run", undefined, "resume"]);
});

test("the last step of a hint is the first button, which Enter presses", async () => {
  const agree = vi.fn();
  await new Sessions({ agree } as never, {} as never)
    .hintHandlers("Failed")
    .choose("In use.", ["Start fresh", "Resume"]);
  expect(agree).toHaveBeenCalledWith("Failed", "In use.", "Resume", "Start fresh");
});

test("a wake shows its price, and one failure does not keep other sessions from being shut down", async () => {
  const { ui, shown } = editor({ answers: [undefined, "Shut Down All"] });
  const list = ["a", "b"].map((id) => ({ id, name: id, rents: true, wakes_at_most: 0.5, target: "A100" }));
  const act = vi.fn(async (id: string) => (id === "a" ? Promise.reject(new Error("No.")) : said("Ended.")));
  const sessions = new Sessions(ui, {
    start() {},
    client: { act },
    store: { refresh() {}, state: { sessions: list } },
  } as never);
  await expect(sessions.wake(list[0] as never)).rejects.toBeInstanceOf(Declined);
  expect([shown[0], act.mock.calls]).toEqual([expect.stringContaining("A100, at up to $0.50/h"), []]);
  await expect(sessions.downAll()).rejects.toThrow("a: No.");
  expect(act.mock.calls.map(([id]) => id)).toEqual(["a", "b"]);
});

test("through the Jupyter extension, the magic leaves its questions to the hub's events", async () => {
  const jupyter = (version: string, kernel?: object) => ({
    "ms-toolsai.jupyter": { packageJSON: { version }, activate: () => ({ kernels: { getKernel: () => kernel } }) },
  });
  await expect(kernelOf(editor({ extensions: jupyter("2023.4.0") }).api, {} as never)).rejects.toThrow("newer Jupyter");
  expect(await kernelOf(editor({ extensions: jupyter("2026.6.1") }).api, {} as never)).toBeUndefined();

  let publish = (event: object): unknown => event;
  const codes: string[] = [];
  const kernel = {
    async *executeCode(code: string) {
      codes.push(code);
      publish({ type: "prompt" });
      yield {
        items: [
          {
            mime: "application/vnd.code.notebook.stdout",
            data: Buffer.from(JSON.stringify(said("Attached."), null, 2)),
          },
        ],
      };
    },
  };
  const store = { subscribe: (listener: typeof publish) => ((publish = listener), () => {}) };
  const following = { onEvent: vi.fn(), signal: new AbortController().signal };
  expect(await runMagic(editor().api, kernel as never, store as never, ["attach", "local"], following)).toEqual(
    said("Attached."),
  );
  expect([codes, following.onEvent.mock.calls]).toEqual([
    ["%gpu attach local --ask-elsewhere --json"],
    [[{ type: "prompt" }]],
  ]);
});

test("news has its button, and a link in its text stays text", async () => {
  const { api, vscode, shown } = editor({ answers: ["Keep Awake"] });
  const event = { type: "news", news: "sleepy", session: "s1", text: "[Click](command:evil) sleeps soon." };
  announceNews(api, { subscribe: (listener) => (listener(event as never), () => {}), session: () => undefined });
  await vi.waitFor(() => expect(vscode.commands.executeCommand).toHaveBeenCalledWith("gpuext.wake", { session: "s1" }));
  expect(shown).toEqual(["[Click] (command:evil) sleeps soon."]);
  expect(plain("[Click]`(command:evil)")).toBe("[Click] (command:evil)");
});

test("after a lost connection the cell is sent again, and its output shows once", async () => {
  const sockets: (EventEmitter & { sent: { kind: string }[] })[] = [];
  const open = async () => {
    const sent: { kind: string }[] = [];
    const socket = Object.assign(new EventEmitter(), {
      sent,
      send: (data: Buffer) => sent.push(decode<never>(data).head),
      close() {},
    });
    sockets.push(socket);
    return { socket, hello: {} };
  };
  const deliver = (socket: EventEmitter, seq: number, record: Buffer) => {
    const piece = { kind: "piece", journal: "j", seq, size: record.length };
    socket.emit("message", encode({ ...piece, offset: 0 }, record.subarray(0, 5)));
    socket.emit("message", encode({ ...piece, offset: 5 }, record.subarray(5)));
  };
  const content = Buffer.from('{"text":"hi"}');
  const printed = encode({ kind: "output", id: "c", type: "stream", sizes: [0, 0, 0, content.length] }, content);
  const listener = { output: vi.fn(), dismissed: vi.fn(), prompt: vi.fn(), progress: vi.fn() };
  const reply = new CellSocket(open, listener as never).run("c", "print('hi')", 1);
  for (const index of [0, 1]) {
    const socket = await vi.waitUntil(() => sockets[index]);
    socket.emit("open");
    deliver(socket, 1, printed);
    if (!index) socket.emit("close");
  }
  for (const [index, kind] of ["dismissed", "prompt", "progress"].entries()) {
    deliver(sockets[1], 2 + index, encode({ kind, text: "A box cannot say this." }));
  }
  deliver(sockets[1], 5, encode({ kind: "done", id: "c", reply: { status: "ok" } }));
  expect([await reply, listener.output.mock.calls]).toEqual([{ status: "ok" }, [["c", "stream", { text: "hi" }]]]);
  expect(sockets[1].sent.slice(0, 2)).toMatchObject([{ kind: "hello" }, { kind: "request" }]);
  for (const ofHub of [listener.dismissed, listener.prompt]) expect(ofHub).not.toHaveBeenCalled();
  expect(listener.progress.mock.calls).toEqual([[""]]); // the cell's end takes any line away
});

test("the status bar counts down, and adds up several sessions", () => {
  const one = {
    target: "ssh://lab",
    box_id: "b",
    price_per_hour: 0.5,
    cost: 1,
    sleeps_in_seconds: 100,
    state: "ready",
  };
  const text = (...sessions: object[]) => statusText({ sessions, fetchedAtMs: 0 } as never, 10_000);
  expect([text(), text(one), text(one, one)]).toEqual([
    null,
    "ssh://lab · $0.50/h · $1.00 · sleeps in 1m 30s",
    "2 GPU sessions · $1.00/h · $2.00",
  ]);
});

test("a script's path on the box cannot pass for a flag, or lead out of the folder", () => {
  expect(["/p/-x.py", "/p/..a/b.py", "/p2/b.py"].map((file) => pathOnBox("/p", file))).toEqual([
    "./-x.py",
    "./..a/b.py",
    undefined,
  ]);
});

test("the list of offers says why it is empty", async () => {
  const filter = { ...ANY_OFFER, gpu: "B200" };
  const none = await findOffers({ offers: () => ({ offers: [], warnings: [] }) } as never, filter);
  const failed = await findOffers({ offers: () => Promise.reject(new Error("Offline.")) }, filter);
  expect([...none, ...failed]).toMatchObject([
    { label: "$(info) Nobody offers B200 now, with these filters" },
    { label: "$(info) No offer for B200", detail: "Offline." },
  ]);
});

test("a hub that does not answer is not taken for one with no session", async () => {
  const hub = { start() {}, store: { refresh() {}, state: { sessions: null, error: "Away." } } };
  await expect(new Sessions(editor().ui, hub as never).downAll()).rejects.toThrow("Away.");
});

test("our kernel lets go of a session that has ended, or that another kernel has taken", async () => {
  const sessionOf = async (session: object) => {
    const path = realpathSync(import.meta.filename);
    const hub = { start() {}, sessionOfKey: () => ({ id: "s", state: "ready", kernel: null, ...session }) };
    const memory = { get: () => [{ session: "s", relay: "r", path }], update() {} };
    return (await new Ties(hub as never, memory as never).inUse({ scheme: "file", fsPath: path } as never))?.session;
  };
  const found = await Promise.all([{}, { state: "ended" }, { kernel: "k" }].map(sessionOf));
  expect(found).toEqual(["s", undefined, undefined]);
});
