/** A value that React can follow. */
export class Observable<T> {
  private readonly listeners = new Set<() => void>();

  constructor(public value: T) {}

  subscribe = (listener: () => void): (() => void) => {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  };

  set(value: T): void {
    this.value = value;
    for (const listener of [...this.listeners]) listener();
  }
}
