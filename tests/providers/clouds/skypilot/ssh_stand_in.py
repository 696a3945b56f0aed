"""The `ssh` that SkyPilot finds. Its arguments are the real one, the port that stands for 22, a log, and SkyPilot's.

A simulated box has no package manager, and SkyPilot's set-up of a box installs packages and downloads. So
commands are only written down. What gets through is rsync, the moves of what it brought within the box's home, and our
guard. The guard's copy of the set-up does not. With a file `LOG.hang`, the set-up never ends.
"""

import os
import re
import sys
import time

MOVE = r"\(mkdir -p ~/[\w./-]* && cp -rf ~/\.sky/\.runtime_files/[\w/*-]+ ~/[\w./-]+\)"
GUARD = r"echo [\w+/=]+ \| base64 -d \| sh -s gpuext-guard"


def main():
    ssh, port, log, *words = sys.argv[1:]
    real = [ssh, "-F", "/dev/null", "-p", port, "-o", "ControlMaster=no", "-o", "ControlPath=none"]
    if "--server" in words and words[words.index("--server") - 1] == "rsync":
        os.execv(ssh, [*real, *words])
    with open(log, "a") as file:
        print(*words, file=file)
    while os.path.exists(f"{log}.hang") and re.search(MOVE, " ".join(words)):
        time.sleep(0.1)
    if moves := re.findall(f"{MOVE}|{GUARD}", " ".join(words)):
        login = next(index for index, word in enumerate(words) if word.startswith("ubuntu@"))
        os.execv(ssh, [*real, *words[: login + 1], " && ".join(moves)])


if __name__ == "__main__":
    main()
