"""Two peers on a real socket."""

import asyncio
import os
import socket

import pytest

from jupyter_gpuext.link.peer import Peer
from jupyter_gpuext.link.transport import SocketStream
from jupyter_gpuext.model.errors import NotFound, ProtocolError
from jupyter_gpuext.protocol import calls, files, from_client, notes
from jupyter_gpuext.protocol.messages import HubCall

NOT_UTF8 = os.fsdecode(b"latin\xe9")


class OfALaterRelease(HubCall[None], tag="later"):
    pass


class NoteAsCall(HubCall[None], tag="ack"):
    seq: int


async def digests(call):
    if not call.paths:
        raise NotFound("No paths.", code="no_paths")
    return files.Digests(dict.fromkeys(call.paths, "0"))


async def wrong_reply(call):
    return calls.Backlog("many", 0, None)


def converse(talk, hub_routes=()):
    """Afterwards the link must still carry a call."""

    async def run():
        agent_routes = [files.HashPlainly.route(digests), calls.GetBacklog.route(wrong_reply), notes.Shown.route(print)]
        ends = [SocketStream(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
        hub, agent = Peer(ends[0], hub_routes), Peer(ends[1], agent_routes)
        serving = asyncio.gather(hub.serve(), agent.serve())
        await talk(hub, agent)
        assert await hub.call(files.HashPlainly([NOT_UTF8])) == files.Digests({NOT_UTF8: "0"})
        hub.close()
        await serving

    asyncio.run(run())


@pytest.mark.parametrize(
    ("call", "error", "code"),
    [
        (OfALaterRelease(), ProtocolError, "unknown_call"),
        (NoteAsCall(1), ProtocolError, "unknown_call"),
        (files.HashPlainly([1]), ProtocolError, ProtocolError.code),
        (calls.GetBacklog(), ProtocolError, ProtocolError.code),
        (files.HashPlainly([]), NotFound, "no_paths"),
    ],
    ids=["unknown", "a note's name", "malformed", "malformed reply", "refused"],
)
def test_a_call_that_cannot_be_answered_gets_an_error_and_the_link_stays(call, error, code):
    async def talk(hub, agent):
        with pytest.raises(error) as raised:
            await hub.call(call)
        assert raised.value.code == code

    converse(talk)


def test_a_box_cannot_speak_as_the_hub():
    heard = []

    async def talk(hub, agent):
        agent.note(from_client.Interrupt("cell", "token"))
        agent.note(notes.Ports([8000]))
        with pytest.raises(ProtocolError, match="no call"):
            await agent.call(files.Read([("secret", "", 0, 10)]))

    converse(talk, [notes.Ports.route(heard.append)])
    assert heard == [notes.Ports([8000])]
