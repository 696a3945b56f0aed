"""What comes back for the code of `exec`. It goes to whoever sent that code, and not to the session's notebook."""

from __future__ import annotations

import contextlib
import json
import secrets
from collections.abc import Iterator

from ...link.tasks import Changes
from ...model.api import EXEC, Event
from ...model.cell_outputs import KINDS, CellOutputs
from ...model.errors import ErrorInfo
from ...protocol import records
from ...protocol.jupyter import CONTENT, Json
from ...protocol.to_client import Ended

#: A reader that is this far behind misses text, since the box must not wait for it.
MAX_UNREAD_TEXT = 32 << 20
_GAP = Event("stderr", text="\n[Some output is left out here: it came faster than it was read.]\n")


class Exec:
    """One run of such code, as far as it has got."""

    def __init__(self) -> None:
        self.id = EXEC + secrets.token_hex(8)
        self.changes = Changes()
        self.outputs = CellOutputs()
        #: Printed text and notices that the caller has yet to get.
        self.unread: list[Event] = []
        self._unread_size = 0
        #: Once it has ended, the kernel's reply or one in its place.
        self.reply: Json | None = None
        #: Why the kernel did not answer.
        self.failure: ErrorInfo | None = None
        self.is_from_box = False
        self.may_have_written = False

    def take_unread(self) -> list[Event]:
        events = self.unread
        self.unread = []
        self._unread_size = 0
        return events

    def tell(self, event: Event) -> None:
        if self._unread_size < MAX_UNREAD_TEXT:
            self.unread.append(event)
            self._unread_size += len(event.text or "") + 100
        elif self.unread[-1] is not _GAP:
            self.unread.append(_GAP)
        self.changes.notify()

    def add_output(self, kind: str, content: Json) -> None:
        self.outputs.add(kind, content)
        if kind == "stream":
            self.tell(Event("stdout" if content["name"] == "stdout" else "stderr", text=str(content["text"])))

    def end(self, reply: Json, failure: ErrorInfo | None) -> None:
        if self.reply is None:
            self.reply = reply
            self.failure = failure
            self.changes.notify()


class Execs:
    """Those whose callers are waiting."""

    def __init__(self) -> None:
        self._open: dict[str, Exec] = {}
        #: What the box said of its folder with the record that comes next. None is not known.
        self.files_changed: bool | None = None

    @property
    def ids(self) -> list[str]:
        return list(self._open)

    @contextlib.contextmanager
    def new(self) -> Iterator[Exec]:
        one = Exec()
        self._open[one.id] = one
        try:
            yield one
        finally:
            del self._open[one.id]

    def on_record(self, record: records.Record, is_whole: bool) -> None:
        """A box may have sent anything."""
        match record:
            case records.Notice():
                for one in self._open.values():
                    one.tell(Event("notice", text=record.text))
            case records.Output() if record.id in self._open and record.type in KINDS:
                one = self._open[record.id]
                if not is_whole:
                    return one.tell(Event("notice", text="An output is too large to keep. Write it to a file."))
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    # Half of a surrogate pair cannot be sent on.
                    parsed = json.loads(bytes(record.parts()[CONTENT]).decode(errors="replace"))
                    one.add_output(
                        record.type, json.loads(json.dumps(parsed, ensure_ascii=False).encode(errors="replace"))
                    )
            case records.Done() if record.id in self._open:
                one = self._open[record.id]
                one.is_from_box = True
                one.may_have_written = self.files_changed is not False
                one.end(record.reply or {"status": "aborted"}, _failure(record.reply) if record.failed else None)
        return None

    def on_end(self, ended: Ended) -> None:
        """Without the box."""
        if one := self._open.get(ended.id):
            one.end(ended.reply or {"status": "aborted"}, ended.error or _failure(ended.reply))


def _failure(reply: Json | None) -> ErrorInfo:
    text = str((reply or {}).get("evalue", "The code did not run."))
    match (reply or {}).get("ename"):
        case "BoxLost":
            return ErrorInfo("BoxGone", text, code="box_gone")
        case "KeyboardInterrupt":
            return ErrorInfo("GpuextError", text, code="interrupted")
    return ErrorInfo("GpuextError", text)
