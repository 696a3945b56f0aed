import { Declined } from "@jupyter-gpuext/hub-client";
import type { Following, HubClient, Outcome, Prompt } from "@jupyter-gpuext/hub-client";
import type * as vscode from "vscode";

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

  async answer({ id, text, kind }: Prompt): Promise<void> {
    const typed = { prompt: plain(text), password: kind === "secret", ignoreFocusOut: true };
    const value = await (kind === "confirm"
      ? this.agree("GPU session", text, "Yes").then(
          () => "yes",
          () => "no",
        )
      : this.vscode.window.showInputBox(typed));
    await this.client.answer(id, value ?? null).catch(() => undefined); // another front end may have been quicker
  }

  warn(text: string): void {
    void this.vscode.window.showWarningMessage(plain(text));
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

  tell({ message, session }: Pick<Outcome, "message"> & Partial<Outcome>): void {
    const { window } = this.vscode;
    if (session?.unreleased?.length) void window.showErrorMessage(plain(session.problem ?? message));
    else void window.showInformationMessage(plain(message));
  }
}
