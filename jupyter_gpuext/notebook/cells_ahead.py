"""The cells that the relay has sent ahead of their turn, and what has come back for them meanwhile."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from ..protocol.from_client import Behind, Request
from .hub_socket import HubSocket

_BEHIND = "behind"


class CellsAhead:
    """The kernel shows each cell in its turn, so the output of a later one is put off until then."""

    def __init__(self, socket: HubSocket) -> None:
        self._socket = socket
        #: By the id of the editor's request, which a part of a cell does not have.
        self._sent: dict[str, Request] = {}
        self._given_up: set[str] = set()
        self._behind = Behind()
        #: The newest cell that was sent, unless the queue has been stopped since.
        self.last: str | None = None
        #: Only the socket's thread uses this.
        self._put_off: dict[str, list[Callable[[], None]]] = {}

    def __contains__(self, cell: str) -> bool:
        return cell in self._sent or cell in self._given_up

    def __len__(self) -> int:
        return len(self._sent)

    @property
    def request_ids(self) -> list[str]:
        return [request.id for request in list(self._sent.values())]

    def send(self, cell: str, request: Request) -> None:
        request.after = self.last
        self.last = request.id
        self._sent[cell] = request
        self._socket.call_soon(self._put_off.setdefault, request.id, [])
        self._socket.send(request, until_end_of=request.id)

    def tell(self, behind: Behind) -> None:
        if behind != self._behind:
            self._behind = behind
            self._socket.send(behind, until_end_of=_BEHIND)
            if behind == Behind():
                self._socket.forget(_BEHIND)

    def take(self, cell: str) -> Request | None:
        """When its turn has come. None if it was given up."""
        request = self._sent.pop(cell, None)
        if request:
            self._socket.keep(replace(request, after=None), until_end_of=request.id)
        return request

    def let_through(self, request_id: str) -> None:
        self._socket.call_soon(self._let_through, request_id)

    def give_up(self) -> None:
        """A cell has failed, so the box drops the rest, as the kernel does."""
        self._given_up = set(self._sent)
        self.last = None
        while self._sent:
            request = self._sent.popitem()[1]
            self._socket.forget(request.id)
            self.let_through(request.id)
        self.tell(Behind())

    def in_its_turn(self, request_id: str, handle: Callable[[], None]) -> None:
        """From the socket's thread."""
        if request_id in self._put_off:
            self._put_off[request_id].append(handle)
        else:
            handle()

    def _let_through(self, request_id: str) -> None:
        for handle in self._put_off.pop(request_id, []):
            handle()
