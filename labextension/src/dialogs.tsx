import { Declined, duration, messageOf } from "@jupyter-gpuext/hub-client";
import type { Prompt, Session } from "@jupyter-gpuext/hub-client";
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
          <Sentence text={line} />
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

export async function ask({ text, kind }: Omit<Prompt, "id">): Promise<string | null> {
  const title = "GPU session";
  if (kind !== "confirm") {
    const options = { title, label: text };
    return (await (kind === "secret" ? InputDialog.getPassword(options) : InputDialog.getText(options))).value;
  }
  const buttons = [Dialog.cancelButton({ label: "No" }), Dialog.warnButton({ label: "Yes" })];
  return (await showDialog({ title, body: paragraphs(text), buttons, defaultButton: 0 })).button.accept ? "yes" : "no";
}

/** Returns those that were changed, as the flags of `set` take them. */
export async function askLimits(session: Session): Promise<Record<string, string> | null> {
  const time = (seconds: number | null) => (seconds === null ? "off" : duration(seconds).replace(" ", ""));
  const fields = [
    ["idle", "Sleep when idle for", time(session.idle_seconds)],
    ["away", "Longest time without the laptop", time(session.away_seconds)],
    ["budget", "Budget in USD", String(session.budget ?? "off")],
    ["max_time", "Longest time on boxes", time(session.max_time_seconds)],
    ["max_price", "Highest price in USD an hour", String(session.max_price ?? "off")],
  ] as const;
  const changed: Record<string, string> = {};
  const body = (
    <div className="gpuext-dialog">
      {fields.map(([name, label, value]) => (
        <label key={name} className="gpuext-field">
          {label}
          <input className="jp-mod-styled" defaultValue={value} onChange={(e) => (changed[name] = e.target.value)} />
        </label>
      ))}
      <p className="gpuext-faint">Times read 90s, 15m or 1h30m. Write off for no limit.</p>
    </div>
  );
  const buttons = [Dialog.cancelButton(), Dialog.okButton({ label: "Set" })];
  const { button } = await showDialog({ title: `Limits of ${session.name}`, body, buttons });
  return button.accept && Object.keys(changed).length ? changed : null;
}
