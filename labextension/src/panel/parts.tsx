import { HubError, inPlainWords } from "@jupyter-gpuext/hub-client";
import type { Step } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import type { Fetched } from "../context";
import { reasonOf, Sentence } from "../dialogs";

interface ButtonProps {
  children: React.ReactNode;
  /** It stays disabled until this settles. */
  onClick: () => unknown;
  kind?: "primary" | "grave";
  label?: string;
  disabled?: boolean;
}

export function Button({ children, onClick, kind, label, disabled }: ButtonProps): React.ReactElement {
  const [isBusy, setBusy] = React.useState(false);
  const click = () => {
    if (isBusy) return;
    setBusy(true);
    void Promise.resolve(onClick()).finally(() => setBusy(false));
  };
  // Not `disabled` while busy, which would take the keyboard's focus away.
  return (
    <button
      className="gpuext-button"
      data-kind={kind}
      aria-label={label}
      aria-disabled={isBusy}
      disabled={disabled}
      onClick={click}
    >
      {children}
    </button>
  );
}

export function Note({ kind, text }: { kind: "error" | "warning" | "info"; text: string }): React.ReactElement {
  return (
    <p className="gpuext-note" data-kind={kind} role={kind === "error" ? "alert" : "status"}>
      <Sentence text={inPlainWords(text)} />
    </p>
  );
}

export function Loading({ text }: { text: string }): React.ReactElement {
  return (
    <p className="gpuext-loading" role="status">
      <span className="gpuext-spinner" /> {text}…
    </p>
  );
}

interface AwaitedProps<T> {
  fetched: Fetched<T>;
  doing: string;
  children: (value: T) => React.ReactNode;
  /** How to take a step of an error's hint, if that can be done here. */
  taking?: (step: Step) => (() => unknown) | undefined;
}

export function Awaited<T>({ fetched, doing, children, taking }: AwaitedProps<T>): React.ReactElement {
  if (fetched.value !== undefined) return <>{children(fetched.value)}</>;
  if (fetched.isLoading) return <Loading text={doing} />;
  const steps = fetched.error instanceof HubError ? (fetched.error.hint?.steps ?? []) : [];
  return (
    <div>
      <Note kind="error" text={reasonOf(fetched.error)} />
      <div className="gpuext-buttons">
        {steps.map((step) => {
          const take = taking?.(step);
          return (
            take && (
              <Button key={step.label} kind="primary" onClick={take}>
                {step.label}
              </Button>
            )
          );
        })}
        <Button onClick={fetched.reload}>Try again</Button>
      </div>
    </div>
  );
}

interface SectionProps {
  title: string;
  badge?: number;
  children: React.ReactNode;
}

/** What it holds is made, and so fetched, only while it is open. */
export function Section({ title, badge, children }: SectionProps): React.ReactElement {
  const [isOpen, setOpen] = React.useState(false);
  return (
    <details className="gpuext-section" onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        {title} {!!badge && <span className="gpuext-tag">{badge}</span>}
      </summary>
      {isOpen && <div>{children}</div>}
    </details>
  );
}

export function Facts({ facts }: { facts: [string, React.ReactNode][] }): React.ReactElement {
  return (
    <dl className="gpuext-facts">
      {facts
        .filter(([, value]) => value)
        .map(([name, value]) => (
          <React.Fragment key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </React.Fragment>
        ))}
    </dl>
  );
}
