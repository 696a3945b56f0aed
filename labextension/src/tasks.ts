import { Observable } from "./observable";

/** A line of progress. Those of one stage replace each other. */
export interface Progress {
  text: string;
  stage: string;
}

export interface TaskView {
  id: number;
  title: string;
  stages: (Progress & { sinceMs: number })[];
  /** By label. */
  buttons: Record<string, () => unknown>;
}

export interface Task {
  stage: (progress: Progress | string) => void;
  offer(buttons: TaskView["buttons"]): void;
}

const NOTICED_AFTER_MS = 1000;

/**
 * What is under way, for the top of the sidebar. JupyterLab's notifications would not do: one that is dismissed while
 * it is being drawn spins for ever.
 */
export class Tasks extends Observable<readonly TaskView[]> {
  private count = 0;

  /** `reveal` is called for one that takes a while. */
  constructor(private readonly reveal: () => void) {
    super([]);
  }

  async run<T>(title: string, work: (task: Task) => Promise<T>): Promise<T> {
    const id = ++this.count;
    const change = (changed: (view: TaskView) => Partial<TaskView>) =>
      this.set(this.value.map((view) => (view.id === id ? { ...view, ...changed(view) } : view)));
    this.set([...this.value, { id, title, stages: [], buttons: {} }]);
    const timer = setTimeout(this.reveal, NOTICED_AFTER_MS);
    try {
      return await work({
        stage: (progress) => change(({ stages }) => ({ stages: withStage(stages, progress) })),
        offer: (buttons) => change(() => ({ buttons })),
      });
    } finally {
      clearTimeout(timer);
      this.set(this.value.filter((view) => view.id !== id));
    }
  }
}

/** A stage that only counts on, such as an upload, stays one line. */
function withStage(stages: TaskView["stages"], next: Progress | string): TaskView["stages"] {
  const progress = typeof next === "string" ? { text: next, stage: next.split(":")[0]! } : next;
  const last = stages.at(-1);
  if (last?.stage === progress.stage) return [...stages.slice(0, -1), { ...last, ...progress }];
  return [...stages, { ...progress, sinceMs: Date.now() }];
}
