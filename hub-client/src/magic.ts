/** IPython would evaluate what is in braces or follows a dollar sign, and a line break would start a statement. */
const UNSAFE = /[{}$"\p{Cc}\u2028\u2029]|\\$/u;

export function magicLine(...words: string[]): string {
  const quoted = words.map((word) => {
    if (UNSAFE.test(word)) throw new Error("A name here cannot hold braces, dollar signs, quotes or line breaks.");
    return /^[\w.,:/@=+-]+$/.test(word) ? word : `"${word}"`;
  });
  return ["%gpu", ...quoted].join(" ");
}

/** By its text, as that is all of an error that comes through a kernel. */
export function asksResumeOrFresh(error: Error): boolean {
  return /--resume\b.*--fresh/.test(error.message);
}

export function lacksMagic(errorText: string): boolean {
  return /magic function .*gpu.* not found/.test(errorText);
}

/** Without the line that says what is being rented, which the user has agreed to. */
export function warningsAmong(stderrLines: readonly string[]): string[] {
  return stderrLines.filter((line) => line && !line.startsWith("Renting "));
}
