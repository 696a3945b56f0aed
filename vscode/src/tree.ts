import { ago, bytes, boxPrice, machine, memory, usd } from "@jupyter-gpuext/hub-client";
import type { HubStore, Session } from "@jupyter-gpuext/hub-client";
import type { EventEmitter, TreeDataProvider, TreeItem } from "vscode";
import type { Api } from "./ui.js";

/** A command gets the node that it was called on. */
export interface Node {
  session: string;
  checkpoint?: string;
  item: TreeItem;
  children?: () => Node[] | Promise<Node[]>;
}

const ICONS: Partial<Record<Session["state"], string>> = {
  ready: "vm-active",
  busy: "vm-running",
  asleep: "vm-outline",
  failed: "error",
  ended: "warning",
};

/** The sessions view in the side bar. */
export class SessionTree implements TreeDataProvider<Node> {
  private readonly changed: EventEmitter<undefined>;
  readonly onDidChangeTreeData;

  constructor(
    private readonly vscode: Api,
    private readonly store: HubStore,
  ) {
    this.changed = new vscode.EventEmitter();
    this.onDidChangeTreeData = this.changed.event;
    let seen = store.state.sessions;
    store.subscribe(() => seen !== (seen = store.state.sessions) && this.changed.fire(undefined));
  }

  getTreeItem(node: Node): TreeItem {
    return node.item;
  }

  getChildren(parent?: Node): Node[] | Promise<Node[]> {
    return parent
      ? (parent.children?.() ?? [])
      : (this.store.state.sessions ?? []).map((session) => this.ofSession(session));
  }

  private ofSession(session: Session): Node {
    const { TreeItemCollapsibleState: State, ThemeIcon, Uri } = this.vscode;
    const node = (key: string, label: string, icon: string, item: TreeItem = {}, more: Partial<Node> = {}): Node => ({
      session: session.id,
      item: { id: `${session.id} ${key}`, label, iconPath: new ThemeIcon(icon), ...item },
      ...more,
    });
    const fact = (label: string, icon: string, description: string | null | undefined) =>
      description ? [node(label, label, icon, { description, tooltip: description })] : [];
    const group = (label: string, icon: string, children: Node["children"]) =>
      node(
        label,
        label,
        icon,
        { collapsibleState: State.Collapsed, contextValue: `gpuext.${label.toLowerCase()}` },
        { children },
      );
    const checkpoints = async () =>
      (await this.store.client.checkpoints(session.id)).map(({ id, created, variables, bytes: size }) => {
        const isCurrent = id === session.checkpoint?.id;
        const item = {
          description: `${ago(created, Date.now())} · ${bytes(size)}`,
          tooltip: `${id}: ${variables.join(", ")}`,
        };
        const label = variables.slice(0, 5).join(", ") || "No variables";
        return node(
          id,
          label,
          isCurrent ? "circle-filled" : "circle-outline",
          { ...item, contextValue: "gpuext.checkpoint" },
          { checkpoint: id },
        );
      });
    const ports = () =>
      (session.forwards ?? []).map(({ port, local }) => {
        const command = { title: "Open", command: "vscode.open", arguments: [Uri.parse(`http://localhost:${local}`)] };
        return node(`port ${port}`, String(port), "globe", { description: `localhost:${local}`, command });
      });
    const use = session.usage?.gpus.map(
      (gpu) => `${gpu.percent ?? 0}%, ${memory(gpu.memory_used ?? 0)} of ${memory(gpu.memory_total ?? 0)}`,
    );
    const children = () => [
      ...fact("Problem", "error", session.problem),
      ...fact(
        "Cost",
        "credit-card",
        usd(session.cost) + (session.budget === null ? " so far" : ` of ${usd(session.budget)}`),
      ),
      ...fact("GPU", "pulse", use?.join("; ")),
      ...fact("At risk", "cloud-download", session.at_risk.join("; ")),
      ...fact("Conflicts", "git-merge", session.conflicts?.join(", ")),
      group("Checkpoints", "history", checkpoints),
      group("Ports", "plug", ports),
    ];
    const description = [session.state, machine(session), session.box_id && boxPrice(session)]
      .filter(Boolean)
      .join(" · ");
    const item = { description, tooltip: session.notebook ?? session.folder, collapsibleState: State.Expanded };
    const contextValue = session.box_id ? "gpuext.awake" : "gpuext.asleep";
    return node(
      "session",
      session.name,
      ICONS[session.state] ?? "loading~spin",
      { ...item, contextValue },
      { children },
    );
  }
}
