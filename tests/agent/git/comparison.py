"""The same git commands on the laptop and on the box."""

import subprocess
import zlib

from tests.support.pair import write

QUESTIONS = (
    "git status --porcelain --branch",
    "git status",
    "git diff",
    "git diff HEAD",
    "git diff --cached --stat",
    "git diff-index --quiet HEAD",
    "git ls-files --stage",
    "git ls-files --modified --deleted --others --exclude-standard",
    "git describe --tags --always --dirty --long",
    "git rev-parse HEAD --abbrev-ref HEAD --show-prefix",
    "git log -1 --format='%H %h %an %ad %s %P'",
    "git clean -nd",
)
_RUN = "[(d.returncode, d.stdout, d.stderr) for c in {} for d in [__import__('subprocess').run(c, **{})]]"
_OPTIONS = {"shell": True, "capture_output": True, "text": True, "stdin": subprocess.DEVNULL}


class Both:
    def __init__(self, laptop):
        self.laptop, self.top = laptop, laptop.folder
        self.folder, self.kernel = laptop.folder, None
        write(
            laptop.user_home / ".gitconfig", "[user]\nname = n\nemail = n@example.org\n[init]\ndefaultBranch = main\n"
        )

    def attach(self, host, folder=".", **environ):
        self.host, self.folder = host, self.top / folder
        self.kernel = self.laptop.attached(f"{host.target} --folder .", folder=self.folder, **environ)

    def write(self, files):
        for path, content in files.items():
            write(self.top / path, content)

    def sh(self, script):
        """On the laptop, at the top."""
        done = subprocess.run(f"set -e\n{script}", cwd=self.top, env=self.laptop.env, **_OPTIONS)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def on_box(self, *commands):
        """The status, output and errors of each, from one cell."""
        return self.kernel.value(_RUN.format(list(commands), _OPTIONS))

    def box(self, script):
        ((status, output, errors),) = self.on_box(f"set -e\n{script}")
        assert status == 0, errors
        return output

    def agree(self, *commands, inside="."):
        """Returns the output of each."""
        commands = [f"cd {inside} && {command}" for command in commands or QUESTIONS]
        there = self.on_box(*commands)
        for command, (status, output, errors) in zip(commands, there, strict=True):
            here = subprocess.run(command, cwd=self.folder, env=self.laptop.env, **_OPTIONS)
            assert (command, status, output) == (command, here.returncode, here.stdout), errors + output + here.stdout
        return [output for _, output, _ in there]

    def refused(self, *commands):
        answers = self.on_box(*commands)
        for command, (status, output, errors) in zip(commands, answers, strict=True):
            assert status and output == "" and "%%local" in errors and "Traceback" not in errors, (command, errors)
        return [errors for _, _, errors in answers]

    def on_box_path(self, path="."):
        return self.host.path(self.laptop.box_folder()) / path

    def all_that_the_box_holds(self):
        """The bytes of its folder, of what is above that, and of its copies, with loose objects unpacked."""
        root = self.host.folders()[0]
        files = [file for place in root.glob("state/copies-*") for file in place.rglob("*")]
        data = b""
        for file in (file for file in (*files, *(root / "work").rglob("*")) if file.is_file()):
            content = file.read_bytes()
            data += (
                zlib.decompress(content)
                if content and file.parent.parent.name == "objects" and len(file.parent.name) == 2
                else content
            )
        return data
