import { Declined, HubError, inPlainWords, messageOf } from "@jupyter-gpuext/hub-client";
import type { Prompt } from "@jupyter-gpuext/hub-client";
import { Dialog, InputDialog, showDialog } from "@jupyterlab/apputils";
import * as React from "react";

/** The hub marks commands with backticks. */
export function Sentence({ text }: { text: string }): React.ReactElement {
  return <>{text.split("`").map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part))}</>;
}

function paragraphs(text: string): React.ReactElement {
  const lines = text.split("\n").filter((line) => line.trim());
  return (
    <div className="gpuext-dialog">
      {lines.map((line, index) => (
        <p key={index}>
          <Sentence text={inPlainWords(line)} />
        </p>
      ))}
    </div>
  );
}

export async function confirm(title: string, text: string, label: string, isGrave = false): Promise<boolean> {
  const accept = (isGrave ? Dialog.warnButton : Dialog.okButton)({ label });
  const buttons = [Dialog.cancelButton(), accept];
  return (await showDialog({ title, body: paragraphs(text), buttons, defaultButton: isGrave ? 0 : 1 })).button.accept;
}

/** Returns the label that was pressed, and throws if none was. */
export async function choose(title: string, text: string, labels: string[]): Promise<string> {
  const buttons = [Dialog.cancelButton(), ...labels.map((label) => Dialog.okButton({ label }))];
  const { button } = await showDialog({ title, body: paragraphs(text), buttons });
  if (!button.accept) throw new Declined();
  return button.label;
}

export async function showError(title: string, error: unknown): Promise<void> {
  if (error instanceof Declined) return;
  await showDialog({ title, body: paragraphs(messageOf(error)), buttons: [Dialog.okButton({ label: "Close" })] });
}

/** Returns whether `work` succeeded, and has shown its error if not. */
export async function reporting(title: string, work: () => Promise<unknown>): Promise<boolean> {
  try {
    await work();
    return true;
  } catch (error) {
    void showError(title, error);
    return false;
  }
}

/** For a place that has fields or buttons for the next step, and so needs no advice about flags. */
export function reasonOf(error: unknown): string {
  return error instanceof HubError ? error.reason : messageOf(error);
}

export async function ask({ text, kind }: Omit<Prompt, "id">): Promise<string | null> {
  const title = "GPU session";
  if (kind !== "confirm") {
    const options = { title, label: text };
    return (await (kind === "secret" ? InputDialog.getPassword(options) : InputDialog.getText(options))).value;
  }
  const buttons = [Dialog.cancelButton({ label: "No" }), Dialog.warnButton({ label: "Yes" })];
  return (await showDialog({ title, body: paragraphs(text), buttons, defaultButton: 0 })).button.accept ? "yes" : "no";
}
