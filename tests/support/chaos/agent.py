"""An agent that speaks the link's protocol, and whose every cell takes a while and adds one variable."""

from blake3 import blake3

from jupyter_gpuext.checkpoint.storage.manifest import Blob, Manifest, Part
from jupyter_gpuext.model.api import Usage
from jupyter_gpuext.model.errors import NotFound
from jupyter_gpuext.model.guard import AgentReport
from jupyter_gpuext.protocol import GREETING, calls, checkpoints, from_client, notes, own_files, paths
from jupyter_gpuext.protocol.envelope import Envelope, encode_error, encode_note, encode_reply
from jupyter_gpuext.protocol.frames import FrameParser
from jupyter_gpuext.protocol.packing import join

#: Calls about things that these boxes lack.
CONSTANT = {
    calls.GetUsage: Usage([], 0, 1, 2, 1, 2),
    calls.SetEnviron: None,
    paths.SetPlaces: paths.Placed("", "", [], []),
    calls.HaltCell: None,
    checkpoints.CancelSave: None,
    calls.PrepareForStop: None,
    own_files.BeginSetUp: None,
    own_files.EndSetUp: own_files.Placed([]),
    own_files.SaveFiles: None,
    calls.ListInstalled: calls.Installed(None, {}),
}


def value_of(name):
    return f"the value of {name}".encode()


class Disk:
    def __init__(self):
        self.chunks, self.head, self.cells_seen = {}, None, set()

    @property
    def variables(self):
        return set(self.head.variables) if self.head else set()

    def save(self, names):
        parts = [Part([name], Blob(len(value_of(name)), [self.put(value_of(name))]), []) for name in sorted(names)]
        self.head = Manifest("3.12", parts, {})

    def put(self, data):
        self.chunks[digest := blake3(data).hexdigest()] = bytes(data)
        return digest


class Disks(dict):
    """A machine's: each session's by its folder's name, and the list of those that share it."""

    sharers = None

    @property
    def variables(self):
        return set().union(*(disk.variables for disk in self.values()))


class Agent:
    """It lasts for one boot."""

    def __init__(self, disk, now, on_cell):
        self._disk, self._now, self._on_cell = disk, now, on_cell
        self._link = self._cell = self._terms = self._home_checkpoint = None
        self.heard_at = self._active_at = None
        self.listed_at = now()
        handlers = {
            **{kind: lambda call: CONSTANT[type(call)] for kind in CONSTANT},
            from_client.Request: lambda request: self._start_cell(request.id, float(request.code)),
            from_client.Interrupt: lambda _: self.end_cell(),
            notes.HubIsHere: self._hear_hub,
            calls.Hello: self._hello,
            calls.SetTerms: self._set_terms,
            calls.IsWorking: lambda _: calls.Working(bool(self._cell)),
            calls.ListProcesses: lambda _: calls.Processes([]),
            calls.KillKernel: lambda _: self.end_cell(),
            calls.GetBacklog: lambda _: calls.Backlog(0, 0, self._cell and self._cell[0]),
            calls.WorkIsHome: self._work_is_home,
            checkpoints.Save: self._save,
            checkpoints.Load: self._load,
            checkpoints.Clear: self._clear,
            checkpoints.GetManifest: self._manifest,
            checkpoints.Expect: self._expect,
            checkpoints.GetChunks: lambda call: join([disk.chunks[digest] for digest in call.digests]),
            checkpoints.PutChunks: self._put,
        }
        self._routes = {kind.tag(): kind.route(handler) for kind, handler in handlers.items()}

    def accept(self, link):
        if self._link:
            self._link.end()
        self._link, parser = link, FrameParser()
        link.deliver(GREETING)
        link.on_data = lambda data: [self._handle(Envelope.of(frame)) for frame in parser.feed(bytes(data))]

    def end(self):
        if self._link:
            self._link.end()

    def tick(self):
        if self._cell:
            self._active_at = self._now()
            if self._now() >= self._cell[1]:
                self._disk.save(self._disk.variables | {self._cell[0]})
                self.end_cell(succeeded=True)
        self._send(encode_note(notes.Heartbeat()))

    def end_cell(self, succeeded=False):
        if cell := self._cell:
            self._cell = None
            self._report(finished=cell[0], succeeded=succeeded)

    def report(self):
        terms = self._terms and self._terms[0].after(self._age(self._terms[1]))
        return AgentReport(terms, self._age(self.heard_at), self._age(self._active_at), self._is_safe)

    @property
    def _is_safe(self):
        return not self._cell and self._is_confirmed_home

    @property
    def _is_confirmed_home(self):
        return self._disk.head is not None and self._home_checkpoint == self._disk.head.id

    def _age(self, moment):
        return None if moment is None else self._now() - moment

    def _send(self, data):
        if self._link:
            self._link.deliver(data)

    def _report(self, **news):
        cell, checkpoint = self._cell and self._cell[0], self._disk.head and self._disk.head.id
        self._send(
            encode_note(notes.State(cell, checkpoint=checkpoint, is_confirmed_home=self._is_confirmed_home, **news))
        )

    def _handle(self, envelope):
        if envelope.note and envelope.note not in self._routes:
            return
        route = self._routes[envelope.note or envelope.call]
        try:
            data = encode_reply(route.handler(envelope.open(route.message_type)), envelope.id)
        except NotFound as error:
            data = encode_error(error, envelope.id)
        if envelope.call:
            self._send(data)

    def _start_cell(self, name, seconds):
        if name not in self._disk.cells_seen:
            self._disk.cells_seen.add(name)
            self._on_cell(name, self._disk.variables)
            self._cell = (name, self._now() + seconds)
            self._report()
        elif not self._cell:
            self._report(finished=name)

    def _hear_hub(self, note):
        self.heard_at = self._now()

    def _hello(self, call):
        self._report()
        return calls.About("0" * 8, "/work", "0" * 8, None, "a stand-in")

    def _set_terms(self, call):
        self._terms = (call.terms, self._now())
        self._active_at = max(self._active_at or 0, self._now() - call.used_s_ago)
        return calls.GuardStatus(self._age(self._active_at), bool(self._cell), False, self._is_safe, None)

    def _work_is_home(self, call):
        self._home_checkpoint = call.checkpoint
        self._report()

    def _save(self, call):
        if not self._disk.head:
            self._disk.save([])
            self._report()
        return self._manifest(call)

    def _load(self, call):
        manifest = Manifest.decode(bytes(call.body))
        assert self._disk.chunks.keys() >= manifest.chunks.keys()
        self._disk.head = manifest
        self._report()
        return checkpoints.Loaded(manifest.variables, {}, [])

    def _clear(self, call):
        self._disk.head = None
        self._report()

    def _manifest(self, call):
        if not self._disk.head:
            raise NotFound("There is no checkpoint yet.")
        return checkpoints.EncodedManifest(self._disk.head.encode())

    def _expect(self, call):
        chunks = Manifest.decode(bytes(call.body)).chunks
        return checkpoints.Missing([one for one in chunks if one not in self._disk.chunks])

    def _put(self, call):
        for part in call.contents.parts():
            self._disk.put(part)
