const slashed = (path: string) => path.replaceAll("\\", "/").replace(/\/$/, "");

/** A path of the laptop as Jupyter names it. Null if it lies outside the server's root. */
export function underRoot(root: string, path: string): string | null {
  const top = `${slashed(root)}/`;
  return root && slashed(path).startsWith(top) ? slashed(path).slice(top.length) : null;
}

/** One that is not a full path counts from `folder`. */
export function fullPath(folder: string, path: string): string {
  return /^([a-z]:)?[\\/]/i.test(path) ? path : `${slashed(folder)}/${path}`;
}
