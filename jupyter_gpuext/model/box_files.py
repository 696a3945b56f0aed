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
#: In the state folder of the session for which a machine was got: the sessions that share it.
SHARERS_FILE = "sharers.json"
#: In the state folder of one that has joined a running machine: where that list is.
MACHINE_FILE = "machine"
#: For sh: what a job or a pod must not find from the one before it.
OF_ONE_RUN = f"{AGENT_PID} {ENDED_ITSELF} {AGENT_LOCK} {SHARERS_FILE} {MACHINE_FILE}"
UNCLAIMED = "no laptop came"
