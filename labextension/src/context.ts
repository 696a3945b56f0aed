import { messageOf } from "@jupyter-gpuext/hub-client";
import type { HubState, HubStore, Place } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import type { Actions } from "./actions";
import type { Notebooks, NotebooksState } from "./notebooks";

export type Tab = "Sessions" | "Offers" | "Spend";

export interface Services {
  store: HubStore;
  notebooks: Notebooks;
  actions: Actions;
  show: (tab: Tab) => void;
  attachTo: (place: "local" | Place) => void;
}

export const ServicesContext = React.createContext<Services | null>(null);

export function useServices(): Services {
  return React.useContext(ServicesContext)!;
}

export function useHub(): HubState {
  const { store } = useServices();
  return React.useSyncExternalStore(store.subscribe, () => store.state);
}

export function useNotebooks(): NotebooksState {
  const { notebooks } = useServices();
  return React.useSyncExternalStore(notebooks.subscribe, () => notebooks.state);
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
  error?: string;
  isLoading: boolean;
  reload: () => void;
}

/** Fetches again when `key` changes, once it has stood for `delayMs`. The earlier value stays meanwhile. */
export function useFetched<T>(fetch: () => Promise<T>, key: string, delayMs = 0): Fetched<T> {
  const [round, reload] = React.useReducer((count: number) => count + 1, 0);
  const [result, setResult] = React.useState<{ value?: T; error?: string; of?: string }>({});
  const newest = React.useRef(fetch);
  const wanted = `${round} ${key}`;
  newest.current = fetch;
  React.useEffect(() => {
    let isWanted = true;
    const timer = setTimeout(() => {
      newest.current().then(
        (value) => isWanted && setResult({ value, of: wanted }),
        (error: unknown) => isWanted && setResult({ error: messageOf(error), of: wanted }),
      );
    }, delayMs);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [newest, wanted, delayMs]);
  return { ...result, isLoading: result.of !== wanted, reload };
}
