import { Declined, HubError, inPlainWords, messageOf } from "@jupyter-gpuext/hub-client";
import type { Following, HubClient, Outcome, Prompt, Step } from "@jupyter-gpuext/hub-client";
import type * as vscode from "vscode";
import { notify, withCommands } from "./steps.js";

export type Api = typeof vscode;

/** VS Code turns `[text](command:…)` in a message into a link, and a provider's or a box's text must not. */
export function plain(text: string): string {
  return text.replaceAll("`", "").replaceAll("](", "] (");
}

export function chosen<T>(value: T | undefined | null | ""): T {
  if (value === undefined || value === null || value === "") throw new Declined();
  return value;
}

/** VS Code's dialogs, notifications and progress, with all text kept plain. */
export class Ui {
  constructor(
    readonly vscode: Api,
    private readonly client: Pick<HubClient, "answer">,
  ) {}

  /** Returns the label that was chosen. */
  async agree(question: string, detail: string, ...labels: string[]): Promise<string> {
    return chosen(
      await this.vscode.window.showWarningMessage(plain(question), { modal: true, detail: plain(detail) }, ...labels),
    );
  }

  /** Null if the user gives none. */
  async reply({ text, kind }: Prompt): Promise<string | null> {
    if (kind === "confirm") {
      return this.agree("GPU session", text, "Yes").then(
        () => "yes",
        () => "no",
      );
    }
    const typed = { prompt: plain(text), password: kind === "secret", ignoreFocusOut: true };
    return (await this.vscode.window.showInputBox(typed)) ?? null;
  }

  async answer(prompt: Prompt): Promise<void> {
    const value = await this.reply(prompt);
    await this.client.answer(prompt.id, value).catch(() => undefined); // another front end may have been quicker
  }

  warn(text: string, steps: Step[] = [], session?: string): void {
    void notify(this.vscode, "showWarningMessage", plain(text), steps, session);
  }

  /** Buttons take the place of the hint's text, which is for a command line. */
  fail(error: unknown, session?: string): void {
    const steps = error instanceof HubError ? withCommands(error.hint?.steps) : [];
    const text = error instanceof HubError && steps.length ? inPlainWords(error.reason) : messageOf(error);
    void notify(this.vscode, "showErrorMessage", plain(text), steps, session);
  }

  /** Returns how to set one line of progress in the status bar. Empty text ends it. */
  statusLine(): (text: string) => void {
    let shown: vscode.Disposable | undefined;
    return (text) => {
      shown?.dispose();
      shown = text ? this.vscode.window.setStatusBarMessage(`$(loading~spin) ${text}`) : undefined;
    };
  }

  /** Shows the progress, asks the questions, and passes the warnings on. */
  async follow<T extends Pick<Outcome, "warnings">>(
    title: string,
    work: (following: Required<Following>) => Promise<T>,
    cancellable = false,
  ): Promise<T> {
    const { window, ProgressLocation } = this.vscode;
    const cancelling = new AbortController();
    const options = { location: ProgressLocation.Notification, title: plain(title), cancellable };
    const outcome = await window.withProgress(options, (progress, token) => {
      token.onCancellationRequested(() => cancelling.abort());
      const onEvent: Following["onEvent"] = ({ type, text, prompt }) => {
        if (type === "prompt" && prompt) void this.answer(prompt);
        else if (type === "warning" && text) this.warn(text);
        else if (text) progress.report({ message: plain(text) });
      };
      return work({ onEvent, signal: cancelling.signal }).catch((error: unknown) => {
        throw cancelling.signal.aborted ? new Declined() : error;
      });
    });
    for (const warning of new Set(outcome.warnings)) this.warn(warning);
    return outcome;
  }

  tell(outcome: Pick<Outcome, "message"> & Partial<Outcome>, more: Step[] = []): void {
    const { message, summary, notes = [], steps = [], session } = outcome;
    const text = summary ? [summary, ...notes].join(" ") : message;
    if (session?.unreleased?.length) this.fail(session.problem ?? text);
    else void notify(this.vscode, "showInformationMessage", plain(text), [...steps, ...more], session?.id);
  }
}
