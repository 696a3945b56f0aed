import type { JupyterFrontEnd } from "@jupyterlab/application";
import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";
import { ServicesContext, useHub, useServices, useValue } from "../context";
import type { Services, Tab } from "../context";
import { gpuIcon } from "../icon";
import { Offers } from "./offers";
import { Note } from "./parts";
import { Questions } from "./questions";
import { Sessions } from "./sessions";
import { Spend } from "./spend";
import { TaskCard } from "./task-card";

const TABS: Tab[] = ["Sessions", "Offers", "Spend"];

/** The GPU panel in JupyterLab's left side bar. */
export class Sidebar extends ReactWidget {
  private tab: Tab = "Sessions";

  constructor(private readonly services: Services) {
    super();
    this.id = "gpuext-sidebar";
    this.addClass("gpuext-sidebar");
    Object.assign(this.title, { icon: gpuIcon, caption: "GPU Sessions" });
    this.node.setAttribute("aria-label", "GPU sessions");
  }

  reveal(shell: JupyterFrontEnd.IShell, tab = this.tab): void {
    this.select(tab);
    // Notebook 7 shows a side panel only through this method of its own.
    const notebookShell = shell as { expandLeft?: (id: string) => void };
    if (!this.isVisible) shell.activateById(this.id);
    if (!this.isVisible) notebookShell.expandLeft?.(this.id);
  }

  protected onAfterShow(): void {
    this.update();
  }

  protected onAfterHide(): void {
    this.update();
  }

  /** Nothing while hidden, so that no prices are fetched for nobody. */
  protected render(): React.ReactElement | null {
    if (!this.isVisible) return null;
    return (
      <ServicesContext.Provider value={this.services}>
        <Panel tab={this.tab} select={(tab) => this.select(tab)} />
      </ServicesContext.Provider>
    );
  }

  private select(tab: Tab): void {
    this.tab = tab;
    this.update();
  }
}

function Panel({ tab, select }: { tab: Tab; select: (tab: Tab) => void }): React.ReactElement {
  const { error, sessions } = useHub();
  const tasks = useValue(useServices().tasks);

  function onKeyDown(event: React.KeyboardEvent): void {
    const step = { ArrowRight: 1, ArrowLeft: TABS.length - 1 }[event.key];
    if (!step) return;
    const next = (TABS.indexOf(tab) + step) % TABS.length;
    select(TABS[next]!);
    (event.currentTarget.children[next] as HTMLElement).focus();
  }

  return (
    <>
      <div role="tablist" aria-label="GPU" className="gpuext-tabs" onKeyDown={onKeyDown}>
        {TABS.map((one) => (
          <button
            key={one}
            role="tab"
            aria-selected={one === tab}
            tabIndex={one === tab ? 0 : -1}
            onClick={() => select(one)}
          >
            {one}
          </button>
        ))}
      </div>
      {error && sessions && <Note kind="error" text={`${error} What you see may be out of date. Trying again…`} />}
      {tasks.length ? tasks.map((task) => <TaskCard key={task.id} task={task} />) : <Questions />}
      <div role="tabpanel" aria-label={tab} className="gpuext-page">
        {tab === "Sessions" ? <Sessions /> : tab === "Offers" ? <Offers /> : <Spend />}
      </div>
    </>
  );
}
