"""SQLite connections in processes of their own, as users have them. A process's locks go with any close of the file."""

import ast
import contextlib
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

_SERVER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=30, uri=True)
for line in sys.stdin:
    try:
        print(ascii(database.execute(line).fetchall()), flush=True)
    except sqlite3.Error as error:
        print(ascii(str(error)), flush=True)
database.close()
"""
#: Commits as fast as it can, and keeps the last 5,000 rows.
BUSY = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
for setting in ("synchronous = OFF", "wal_autocheckpoint = 50", "journal_mode = " + sys.argv[2]):
    database.execute("PRAGMA " + setting)
database.executescript("CREATE TABLE t (n INTEGER PRIMARY KEY, noise); CREATE INDEX by_noise ON t (noise)")
for n in range(10**9):
    database.execute("BEGIN")
    database.execute("INSERT INTO t VALUES (?, ?)", (n, os.urandom(200)))
    database.execute("DELETE FROM t WHERE n = ?", (n - 5000,))
    database.execute("COMMIT")
"""


class Connection:
    def __init__(self, path, *statements):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, "-I", "-S", "-c", _SERVER, path], **pipes)
        self("SELECT 1", *statements)

    def __call__(self, *statements):
        for statement in statements:
            print(statement, file=self._process.stdin, flush=True)
            answer = ast.literal_eval(self._process.stdout.readline())
            assert isinstance(answer, list), answer
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def add(self, first, count=1, size=10):
        numbers = f"WITH c(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM c LIMIT {count})"
        self("CREATE TABLE IF NOT EXISTS t (n, noise)", f"{numbers} INSERT INTO t SELECT n, randomblob({size}) FROM c")

    def close(self):
        if self._process.returncode is None:
            self._process.communicate()

    def kill(self):
        self._process.kill()
        self.close()


def query(path, statement="SELECT n FROM t ORDER BY n"):
    """The first column. It works on a copy, which must be valid, so that the file itself is left as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in ("", "-wal", "-journal"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(f"{path}{suffix}", Path(scratch, f"copy{suffix}"))
        with contextlib.closing(sqlite3.connect(Path(scratch, "copy"))) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            return [row[0] for row in database.execute(statement)]
