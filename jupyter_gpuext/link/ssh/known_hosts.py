"""OpenSSH's known_hosts files, for the built-in client."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import asyncssh

from ...system import private_dir, private_opener


class KnownHost:
    """What the files say about one host. New keys go to the first of `user_files`."""

    def __init__(self, host: str, port: int, user_files: Sequence[str], global_files: Sequence[str]) -> None:
        self._name = host if port == 22 else f"[{host}]:{port}"
        self._user_files = [Path(name).expanduser() for name in user_files]
        known = asyncssh.SSHKnownHosts()
        for path in (*self._user_files, *map(Path, global_files)):
            with contextlib.suppress(OSError):
                for line in path.read_text(errors="replace").splitlines():
                    with contextlib.suppress(ValueError):  # ssh also passes over a malformed line
                        known.load(line)
        self.keys, self.authorities, self.revoked = (list(k) for k in known.match(self._name, "", None)[:3])

    @property
    def removal_arguments(self) -> str:
        """For `ssh-keygen -R`."""
        return f"'{self._name}'" + (f" -f '{self._user_files[0]}'" if self._user_files else "")

    def add(self, key: asyncssh.SSHKey) -> None:
        self.keys.append(key)
        if not self._user_files:
            return
        path = self._user_files[0]
        with contextlib.suppress(OSError):  # as with ssh, the key is then trusted for this connection only
            private_dir(path.parent)
            unfinished = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
            with open(path, "ab", opener=private_opener) as file:
                file.write(b"\n" * unfinished + self._name.encode() + b" " + key.export_public_key())
