import { duration } from "@jupyter-gpuext/hub-client";
import type { Provider, Session } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import type { Form } from "./form";

export function keyForm({ title, key_page: page }: Provider): Form {
  const link = /^https:\/\/\S+$/.test(page) ? (
    <a href={page} target="_blank" rel="noreferrer">
      {page}
    </a>
  ) : (
    page
  );
  return {
    title: `Key for ${title}`,
    fields: [{ name: "key", label: "Key", isSecret: true, isRequired: true }],
    help: page && <>Get one at {link}</>,
    accept: "Check and store",
    doing: "Checking the key",
  };
}

/** Its fields are named as the flags of `set`. */
export function limitsForm(session: Session): Form {
  const time = (seconds: number | null) => (seconds === null ? "off" : duration(seconds).replace(" ", ""));
  return {
    title: `Limits of ${session.name}`,
    fields: [
      { name: "idle", label: "Sleep when idle for", value: time(session.idle_seconds) },
      { name: "away", label: "Longest time without the laptop", value: time(session.away_seconds) },
      { name: "budget", label: "Budget in USD", value: String(session.budget ?? "off") },
      { name: "max_time", label: "Longest time on boxes", value: time(session.max_time_seconds) },
      { name: "max_price", label: "Highest price in USD an hour", value: String(session.max_price ?? "off") },
    ],
    help: "Times read 90s, 15m or 1h30m. Write off for no limit.",
    accept: "Set",
    doing: "Setting the limits",
  };
}

export const PORT_FORM: Form = {
  title: "Forward a port",
  fields: [{ name: "port", label: "The box's port", value: "6006", isRequired: true }],
  help: "Write 6006:16006 to choose the port on this machine too.",
  accept: "Forward",
  doing: "Forwarding",
};

export function fetchForm(session: Session, path: string): Form {
  return {
    title: `Fetch ${path}`,
    fields: [{ name: "to", label: "Into the folder", value: "fetched", isRequired: true }],
    help: `In ${session.folder}, unless you give a full path.`,
    accept: "Fetch",
    doing: "Fetching",
  };
}
