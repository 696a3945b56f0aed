"""A real Slurm of one node, whose login node is OpenSSH. Its two "GPUs" are device files that Slurm counts."""

import os
import shlex
import shutil
import socket
import subprocess

from tests.support.sshd import USER, Sshd, free_port

from .daemons import TOOLS, Daemons

UNPACKED = TOOLS / "slurm"
#: For `module load`, which is no part of Slurm.
PROFILE = """\
echo "Welcome to the cluster"
export PATH={bin}:$PATH
module() {{ shift; for name; do [ $name = cuda/12.4 ] || {{ echo "The module $name is unknown" >&2; return 1; }}; done
  export LOADED="$*"; }}
"""
#: Lets a test spoil a call. The file holds how, and is used up unless it says `always`.
WRAPPER = """\
#!/bin/sh
export SLURM_CONF={root}/slurm.conf LD_LIBRARY_PATH={libraries}
fault=$(cat {root}/fault-{name} 2>/dev/null)
case "$*" in *--test-only*) fault=;; esac
case $fault in ""|*always) ;; *) rm {root}/fault-{name};; esac
case $fault in
  lost_answer*) {program} "$@" >/dev/null; echo "{name}: error: Socket timed out on send/recv operation" >&2; exit 1;;
  empty*) kill -9 $PPID;;
  error_body*) echo "gpuext:job=maintenance"; exit;;
  error*) echo "{name}: error: Unable to contact slurm controller (connect failure)" >&2; exit 1;;
esac
exec {program} "$@"
"""


class Slurm(Daemons):
    def __init__(self, root):
        super().__init__(root)
        (libraries,) = UNPACKED.glob("usr/lib/*-gnu")
        self._env = {"SLURM_CONF": str(root / "slurm.conf"), "LD_LIBRARY_PATH": f"{libraries}:{libraries}/slurm-wlm"}
        self._env["PATH"] = os.defpath
        self._configure(libraries / "slurm-wlm")
        self.sshd = Sshd(root / "login")
        (self.sshd.home / ".bash_profile").write_text(PROFILE.format(bin=root / "bin"))

    def start(self):
        root, servers = self.root, UNPACKED / "usr" / "sbin"
        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed")]
        self.spawn("munged", servers / "munged", "-Ff", f"--socket={root}/munge", *files, env=self._env)
        self.until((root / "munge").exists)
        self.spawn("slurmctld", root / "sbin" / "slurmctld", "-D", env=self._env)
        self.spawn("slurmd", root / "sbin" / "slurmd", "-DN", "node", "-d", root / "bin" / "slurmstepd", env=self._env)
        self.until(lambda: self.run("sinfo -h -p gpu -o %T", check=False).strip() == "idle")

    def run(self, line, check=True):
        program, *words = shlex.split(line)
        options = {"env": self._env, "cwd": self.root, "capture_output": True, "text": True}
        done = subprocess.run([UNPACKED / "usr" / "bin" / program, *words], **options)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def jobs(self):
        """By name, the id and the state of each that is not over."""
        rows = (row.split() for row in self.run("squeue -h -a -o '%j %A %T'").splitlines())
        return {name: (id, state) for name, id, state in rows}

    def ours(self):
        return {name: job for name, job in self.jobs().items() if name.startswith("gpuext-")}

    def occupy(self, name, gpus=0):
        """Somebody else's job."""
        self.run(f"sbatch -J {name} -o /dev/null {f'--gres=gpu:{gpus}' * bool(gpus)} --wrap 'sleep 900'")

    def allow_jumps(self):
        """As on a cluster whose nodes let in the owners of their jobs."""
        (self.root / "jump_config").write_text(self.sshd.config("node"))

    def spoil(self, program, how):
        (self.root / f"fault-{program}").write_text(how)

    def heal(self):
        for fault in self.root.glob("fault-*"):
            fault.unlink()

    def clear(self):
        self.heal()
        (self.root / "jump_config").unlink(missing_ok=True)
        self.run(f"scancel -u {USER}")
        self.until(lambda: not self.jobs())

    def close(self):
        super().close()
        self.sshd.close()

    def _configure(self, plugins):
        root = self.root
        for folder in ("bin", "sbin", "spool"):
            (root / folder).mkdir()
        for name in ("slurmctld", "slurmd", "slurmstepd"):  # each goes by the name that it is called with
            (root / "sbin" / name).symlink_to(UNPACKED / "usr" / "sbin" / f"{name}-wlm")
        programs = {name: UNPACKED / "usr" / "bin" / name for name in ("sbatch", "squeue", "scancel", "srun", "sinfo")}
        for name, program in {**programs, "slurmstepd": root / "sbin" / "slurmstepd"}.items():
            text = WRAPPER.format(root=root, name=name, program=program, libraries=self._env["LD_LIBRARY_PATH"])
            (root / "bin" / name).write_text(text)
            (root / "bin" / name).chmod(0o755)
        (root / "bin" / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {root}/jump_config "$@"\n')
        (root / "bin" / "ssh").chmod(0o755)
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        (root / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/zero\nName=gpu Type=a100 File=/dev/full\n")
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmdPort": free_port(),
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "SlurmUser": USER,
            "SlurmdUser": USER,
            "AuthInfo": f"socket={root}/munge",
            "PluginDir": plugins,
            "MailProg": "/bin/true",
            "StateSaveLocation": root / "state",
            "SlurmdSpoolDir": root / "spool",
            "SlurmctldPidFile": root / "slurmctld.pid",
            "SlurmdPidFile": root / "slurmd.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "SlurmdParameters": "config_overrides",
            "GresTypes": "gpu",
            "NodeName": "node NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000 Gres=gpu:a100:2",
            "PartitionName": "gpu Nodes=node Default=YES MaxTime=120",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        (root / "slurm.conf").write_text("\n".join([*lines, "PartitionName=short Nodes=node MaxTime=10\n"]))
