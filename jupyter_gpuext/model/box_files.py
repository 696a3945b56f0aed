"""Files by which a provider's scripts and the agent tell each other things."""

#: In the home folder: a container's variables, each ended by a zero byte.
IMAGE_ENVIRON = ".gpuext-image-environ"
#: In the agent's state folder, for the job or pod that it runs in. The second says why the agent ended that.
AGENT_PID = "agent.pid"
ENDED_ITSELF = "ended-itself"
#: A node that has failed may still hold it on a shared disk.
AGENT_LOCK = "agent.lock"
#: While this exists, the agent only hands its work over, and runs no code. No later start of the box has it.
ONLY_COLLECTING = "/tmp/.gpuext-only-collecting"
#: In the state folder: a script that takes away the links which we made outside our own folder.
UNLINK_SCRIPT = "unlink.sh"
UNCLAIMED = "no laptop came"
