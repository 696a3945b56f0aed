import { Declined, HubError, inPlainWords, messageOf } from "@jupyter-gpuext/hub-client";
import { plain } from "./ui.js";
import type { Api } from "./ui.js";

export interface Field {
  title: string;
  prompt: string;
  value?: string;
  password?: boolean;
  /** A page that the prompt ends with. */
  link?: string;
}

/** It throws if the user backs out. */
export type Ask = (field: Field) => Promise<string>;

/** Only a web address can be one, as VS Code would also run a `command:`. */
export function linkTo(address: string): string {
  return /^https?:\/\/[^\s()[\]"]+$/.test(address) ? `[${address}](${address})` : plain(address);
}

/** Runs `work` until it succeeds. After a failure, its input boxes come back with the cause and with what was typed. */
export async function fillIn<T>(vscode: Api, work: (ask: Ask) => Promise<T>): Promise<T> {
  const typed = new Map<string, string>();
  let problem = "";
  const ask: Ask = async (field) => {
    const value = await show(vscode, { ...field, value: typed.get(field.prompt) ?? field.value }, problem);
    typed.set(field.prompt, value);
    return value;
  };
  for (;;) {
    try {
      return await work(ask);
    } catch (error) {
      if (error instanceof Declined || !typed.size) throw error;
      problem = inPlainWords(error instanceof HubError && error.hint?.steps.length ? error.reason : messageOf(error));
    }
  }
}

function show(vscode: Api, { title, prompt, value = "", password = false, link }: Field, problem: string) {
  const box = vscode.window.createInputBox();
  const ending = link ? ` ${linkTo(link)}` : "";
  Object.assign(box, { title, value, password, prompt: plain(prompt) + ending, ignoreFocusOut: true });
  // It takes the prompt's place.
  if (problem) box.validationMessage = plain(problem) + (link ? ` ${box.prompt}` : "");
  return new Promise<string>((resolve, reject) => {
    box.onDidChangeValue((text) => text !== value && (box.validationMessage = undefined));
    box.onDidAccept(() => resolve(box.value));
    box.onDidHide(() => reject(new Declined()));
    box.show();
  }).finally(() => box.dispose());
}
