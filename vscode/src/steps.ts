import type { Step } from "@jupyter-gpuext/hub-client";
import type { Api } from "./ui.js";

export type Show = "showInformationMessage" | "showWarningMessage" | "showErrorMessage";

const COMMANDS: Partial<Record<string, string>> = {
  attach: "attach",
  down: "down",
  interrupt: "interrupt",
  login: "addKey",
  logs: "logs",
  offers: "attach",
  restore: "restore",
  set: "limits",
  sleep: "sleep",
  status: "sessions.focus",
  wake: "wake",
};

export const VERBS = Object.keys(COMMANDS);

export function step(label: string, verb: string, flag: string | null = null): Step {
  return { label, verb, argument: null, flag };
}

export const RESUME = step("Resume", "attach", "resume");
export const CHANGE_LIMITS = step("Change Limits", "set");

/** Those that a command of ours takes. */
export function withCommands(steps: readonly Step[] = []): Step[] {
  return steps.filter(({ verb }) => verb && VERBS.includes(verb));
}

/** A notification with a button for each step. `text` must be plain already. */
export async function notify(vscode: Api, show: Show, text: string, steps: readonly Step[], session?: string | null) {
  const offered = withCommands(steps);
  const label = await vscode.window[show](text, ...offered.map((one) => one.label));
  const taken = offered.find((one) => one.label === label);
  if (taken) await take(vscode, taken, session);
}

export async function take(vscode: Api, { verb, flag, argument }: Step, session?: string | null): Promise<void> {
  const command = flag === "resume" ? "resume" : COMMANDS[verb ?? ""];
  await vscode.commands.executeCommand(`gpuext.${command}`, { session, ...(argument && { item: argument }) });
}
