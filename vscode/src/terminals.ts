import type { Session } from "@jupyter-gpuext/hub-client";
import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import type { Disposable, ExtensionTerminalOptions, TerminalOptions } from "vscode";
import type { Attacher } from "./attach.js";
import type { Hub } from "./hub.js";
import { AWAY_FROM_FOLDER } from "./program.js";
import type { Sessions } from "./sessions.js";
import type { Ui } from "./ui.js";

/** Shells on a box, through `gpuext shell`, which syncs before and after. */
export class Terminals {
  constructor(
    private readonly ui: Ui,
    private readonly hub: Hub,
    private readonly sessions: Sessions,
    private readonly attacher: Pick<Attacher, "folder">,
  ) {}

  /** For `gpuext` with these words. The session is woken here, where the price can be shown first. */
  async running(session: Session, words: string[]): Promise<TerminalOptions> {
    if (!session.box_id) await this.sessions.wake(session);
    const [shellPath, ...shellArgs] = [...(await this.hub.start()).command, ...words];
    return { shellPath, shellArgs, ...AWAY_FROM_FOLDER, iconPath: new this.ui.vscode.ThemeIcon("circuit-board") };
  }

  async options(session: Session): Promise<TerminalOptions> {
    // Transient, as one that came back with the window would wake the session.
    return { ...(await this.running(session, ["shell", session.id])), name: `GPU: ${session.name}`, isTransient: true };
  }

  open = async (session: Session): Promise<void> => {
    this.ui.vscode.window.createTerminal(await this.options(session)).show();
  };

  /** "GPU Box". With no session, it attaches the folder. */
  offerProfile(fail: (error: unknown) => void): Disposable {
    const { window, Disposable, TerminalProfile } = this.ui.vscode;
    let awaited: string | undefined;
    const provideTerminalProfile = async () => {
      try {
        const hasAny = (await this.sessions.all()).length > 0;
        const options = await this.options(await (hasAny ? this.sessions.one() : this.attacher.folder(undefined)));
        awaited = options.name;
        return new TerminalProfile(options);
      } catch (error) {
        fail(error);
        return new TerminalProfile(this.closingAtOnce());
      }
    };
    return Disposable.from(
      window.registerTerminalProfileProvider("gpuext.box", { provideTerminalProfile }),
      // VS Code leaves the terminal of an extension's profile in a hidden panel.
      window.onDidOpenTerminal((terminal) => {
        if (!awaited || terminal.creationOptions.name !== awaited) return;
        awaited = undefined;
        terminal.show();
      }),
    );
  }

  remoteSsh = async (meant: Session): Promise<void> => {
    const { commands, env, Uri } = this.ui.vscode;
    if (!(await commands.getCommands(true)).some((command) => /^(opensshremotes|openremotessh)\./.test(command))) {
      throw new Error("This needs the Remote-SSH extension. Install it, or use GPU: Open Terminal.");
    }
    const line = `Include "${meant.ssh_config}"`;
    if (!isIncluded(meant.ssh_config ?? "")) {
      await this.ui.agree(
        "Remote-SSH does not know this session yet",
        `Put this line first in ~/.ssh/config:\n${line}`,
        "Copy the Line",
      );
      return env.clipboard.writeText(line);
    }
    if (!meant.box_id) await this.sessions.wake(meant);
    const { ssh_host, remote_folder } = await this.sessions.one(({ id }) => id === meant.id);
    const folder = Uri.from({
      scheme: "vscode-remote",
      authority: `ssh-remote+${ssh_host}`,
      path: remote_folder ?? "/",
    });
    await commands.executeCommand("vscode.openFolder", folder, { forceNewWindow: true });
  };

  /** VS Code reports an error if a profile gives no terminal, also where the user has only said no. */
  private closingAtOnce(): ExtensionTerminalOptions {
    const { EventEmitter } = this.ui.vscode;
    const [written, closed] = [new EventEmitter<string>(), new EventEmitter<number>()];
    const pty = { onDidWrite: written.event, onDidClose: closed.event, open: () => closed.fire(0), close() {} };
    return { name: "GPU Box", pty, isTransient: true };
  }
}

function isIncluded(config: string): boolean {
  try {
    return readFileSync(join(homedir(), ".ssh", "config"), "utf8")
      .replaceAll("~", homedir())
      .includes(config);
  } catch {
    return false;
  }
}
