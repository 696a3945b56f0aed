import type { HubState, HubStore } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import type { Actions } from "./actions";
import type { Moves } from "./moves";
import type { Notebooks } from "./notebooks";
import type { Observable } from "./observable";
import type { Tasks } from "./tasks";

export type Tab = "Sessions" | "Offers" | "Spend";

export interface Services {
  store: HubStore;
  notebooks: Notebooks;
  actions: Actions;
  moves: Moves;
  tasks: Tasks;
  show: (tab: Tab) => void;
}

export const ServicesContext = React.createContext<Services | null>(null);

export function useServices(): Services {
  return React.useContext(ServicesContext)!;
}

export function useHub(): HubState {
  const { store } = useServices();
  return React.useSyncExternalStore(store.subscribe, () => store.state);
}

export function useValue<T>(observable: Observable<T>): T {
  return React.useSyncExternalStore(observable.subscribe, () => observable.value);
}

export function useNow(): number {
  const [, tick] = React.useReducer((count: number) => count + 1, 0);
  React.useEffect(() => {
    const timer = setInterval(tick, 1000);
    return () => clearInterval(timer);
  }, []);
  return Date.now();
}

export interface Fetched<T> {
  value?: T;
  error?: unknown;
  isLoading: boolean;
  reload: () => void;
}

/** Fetches again when `key` changes, once it has stood for `delayMs`. The earlier value stays meanwhile. */
export function useFetched<T>(fetch: () => Promise<T>, key: string, delayMs = 0): Fetched<T> {
  const [round, reload] = React.useReducer((count: number) => count + 1, 0);
  const [result, setResult] = React.useState<{ value?: T; error?: unknown; of?: string }>({});
  const newest = React.useRef(fetch);
  const wanted = `${round} ${key}`;
  newest.current = fetch;
  React.useEffect(() => {
    let isWanted = true;
    const timer = setTimeout(() => {
      newest.current().then(
        (value) => isWanted && setResult({ value, of: wanted }),
        (error: unknown) => isWanted && setResult({ error, of: wanted }),
      );
    }, delayMs);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [newest, wanted, delayMs]);
  return { ...result, isLoading: result.of !== wanted, reload };
}
