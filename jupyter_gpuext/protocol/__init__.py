"""Every message between the relay, the hub and the agent, as a type. `docs/protocols.md` gives the overview."""

#: The version of the session's WebSocket.
CLIENT_VERSION = 1
#: The version of the link to the agent. Raise it with any change of a message: an earlier agent is then replaced.
AGENT_VERSION = 2
#: The first bytes of an agent of any release, with its version before the last line break. Version 1 gives no number.
#: Whatever a login shell prints before them is skipped.
GREETING_START = b"\n\x00gpuext-agent\x00"
GREETING = GREETING_START + b"%d\n" % AGENT_VERSION
#: The exit status of the command that connects, when our folder is no longer on the host.
EXIT_GONE = 86
#: In the agent's state folder: where further channels for bulk data connect. Earlier releases look for this name.
BULK_SOCKET = "lane.sock"
HEARTBEAT_S = 2.0
