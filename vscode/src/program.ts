import { API_VERSION, HubError, parseJson } from "@jupyter-gpuext/hub-client";
import type { Schemas } from "@jupyter-gpuext/hub-client";
import { execFile } from "node:child_process";
import { homedir } from "node:os";
import type { Api } from "./ui.js";

/** What `gpuext hub start --json` prints. */
export interface Started {
  version: string;
  api_version: number;
  hub_file: string;
  context: Schemas["ClientContext"];
  provider_variables: string[];
  secrets: string[];
}

export interface Program extends Started {
  command: string[];
}

/** The status is null if there is no such program. */
export type Exec = (command: string[]) => Promise<{ status: number | null; stdout: string; stderr: string }>;

/** `python -m` imports from the folder that it starts in, and a box may write to the synced one. */
export const AWAY_FROM_FOLDER = { cwd: homedir() };

export const execute: Exec = ([program = "", ...words]) =>
  new Promise((resolve) => {
    execFile(program, words, { ...AWAY_FROM_FOLDER, maxBuffer: 64 << 20, windowsHide: true }, (error, stdout, stderr) =>
      resolve({ status: !error ? 0 : typeof error.code === "number" ? error.code : null, stdout, stderr }),
    );
  });

interface PythonExtension {
  environments: { getActiveEnvironmentPath(): { path: string } };
}

/** No `gpuext` could be run. */
export class NotInstalled extends Error {
  constructor(
    readonly python: string,
    complaint: string,
  ) {
    super(`jupyter-gpuext is not installed in ${python}, and gpuext is not on the PATH. ${complaint}`.trim());
  }
}

async function selectedPython(vscode: Api): Promise<string | undefined> {
  const python = await vscode.extensions.getExtension<PythonExtension>("ms-python.python")?.activate();
  return python?.environments.getActiveEnvironmentPath().path;
}

/** Starts the hub with the first `gpuext` that there is. */
export async function startProgram(vscode: Api, exec: Exec): Promise<Program> {
  const chosen = vscode.workspace.getConfiguration("gpuext").get<string>("path", "");
  const selected = chosen ? undefined : await selectedPython(vscode);
  const python = selected ?? (process.platform === "win32" ? "python" : "python3");
  const usual = [[python, "-m", "jupyter_gpuext"], ["gpuext"]];
  const commands = chosen ? [[chosen]] : selected ? usual : usual.reverse();
  let complaint = "";
  for (const command of commands) {
    const { status, stdout, stderr } = await exec([...command, "hub", "start", "--json"]);
    const started = parseJson<Started & { error?: Schemas["ErrorInfo"] }>(stdout);
    if (started?.error) throw new HubError(started.error);
    if (status === null) continue;
    if (status === 1) {
      // Any failure of ours is JSON, so Python could not load the package.
      complaint = stderr.trim().split("\n").at(-1) ?? "";
      continue;
    }
    if (started?.api_version === API_VERSION) return { ...started, command };
    const older = started && started.api_version > API_VERSION ? "this extension" : "jupyter-gpuext there";
    const version = started ? `jupyter-gpuext ${started.version}` : "of a release";
    throw new Error(`${command[0]} is ${version} that this extension cannot talk to. Update ${older}.`);
  }
  throw chosen
    ? new Error(`The program ${chosen} does not run. Correct the setting gpuext.path. ${complaint}`.trim())
    : new NotInstalled(python, complaint);
}
