import { failureOf } from "./errors.js";
import type { Outcome, Schemas } from "./types.js";

/** IPython would evaluate what is in braces or follows a dollar sign, and a line break would start a statement. */
const UNSAFE = /[{}$"\p{Cc}\u2028\u2029]|\\$/u;

export function magicLine(...words: string[]): string {
  const quoted = words.map((word) => {
    if (UNSAFE.test(word)) throw new Error("A name here cannot hold braces, dollar signs, quotes or line breaks.");
    return /^[\w.,:/@=+-]+$/.test(word) ? word : `"${word}"`;
  });
  return ["%gpu", ...quoted, "--json"].join(" ");
}

/** As words of a `%gpu` line. */
export function flagWord(name: string): string {
  return `--${name.replaceAll("_", "-")}`;
}

/** Reads what a `%gpu … --json` line has printed. `failure` is the kernel's text if the line raised. */
export function magicOutcome(stdout: string, failure?: string): Outcome {
  // A cell that `--resume` follows may print after it.
  const printed = parseJson<Outcome & { error?: Schemas["ErrorInfo"] }>(stdout.slice(0, stdout.indexOf("\n}") + 2));
  if (printed?.error) throw failureOf(printed.error);
  if (printed) return { ...printed, warnings: [...printed.warnings, ...(failure ? [failure] : [])] };
  const step = "Install or upgrade jupyter-gpuext in the kernel's environment, and restart it.";
  throw new Error(`This notebook's kernel did not run \`%gpu\`. ${step}\n${failure ?? ""}`.trim());
}

export function parseJson<T>(text: string): T | undefined {
  try {
    return JSON.parse(text) as T;
  } catch {
    return undefined;
  }
}
