import { HubClient, HubStore } from "@jupyter-gpuext/hub-client";
import type { HubEvent, OpenEvents } from "@jupyter-gpuext/hub-client";
import { PageConfig, URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

const NO_SERVER_EXTENSION = "The Jupyter server has not loaded jupyter-gpuext. Restart it, then reload this page.";

/** The shell words that run `gpuext` where the server does. Empty if our server extension is not there. */
export function gpuextCommand(): string {
  return PageConfig.getOption("gpuextCommand");
}

/** The real path of the folder that the server shows. */
export function serverRoot(): string {
  return PageConfig.getOption("gpuextRoot");
}

/** Everything goes through the Jupyter server, which alone holds the hub's token. */
export function connect(settings: ServerConnection.ISettings): HubStore {
  const client = new HubClient(async (path, init) => {
    if (!gpuextCommand()) throw new Error(NO_SERVER_EXTENSION);
    try {
      return await ServerConnection.makeRequest(URLExt.join(settings.baseUrl, "gpuext/api") + path, init, settings);
    } catch (error) {
      throw init.signal?.aborted ? error : new Error("The Jupyter server does not answer.");
    }
  });
  // A WebSocket, since a browser allows only six other connections to a server across all its tabs.
  const openEvents: OpenEvents = (on) => {
    if (!gpuextCommand()) return () => undefined;
    const token = settings.appendToken && settings.token ? `?token=${encodeURIComponent(settings.token)}` : "";
    const socket = new settings.WebSocket(URLExt.join(settings.wsUrl, "gpuext/events") + token);
    socket.onmessage = ({ data }: MessageEvent<string>) => (data ? on.event(JSON.parse(data) as HubEvent) : on.open());
    socket.onclose = () => on.end();
    return () => socket.close();
  };
  return new HubStore(client, openEvents);
}
