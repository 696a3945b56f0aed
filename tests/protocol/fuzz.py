"""Damage real messages at random, and feed them to all that reads frames.

`python -m tests.protocol.fuzz [COUNT]` is the long version.
"""

import contextlib
import io
import random
import sys

from jupyter_gpuext.model.errors import ProtocolError
from jupyter_gpuext.protocol import files, from_client, notes, records, to_client
from jupyter_gpuext.protocol.entries import Change, Entry
from jupyter_gpuext.protocol.envelope import Envelope, encode_call, encode_note
from jupyter_gpuext.protocol.frames import FrameParser, decode, encode, read_frame
from jupyter_gpuext.protocol.messages import from_frame, to_frame
from jupyter_gpuext.protocol.packing import Packed, pack

ODD_VALUES = [None, True, -1, 1 << 70, 1.5, "3", [], {}, [[]], [None], ["3"], [-1], [1.0], [1 << 70], [0, 3], {"a": 1}]
ODD_BYTES = [b"\xff\xff\xff\xff", b"\0\0\0\0", b"[" * 2000, b"9" * 5000, b"\\ud800", b"\xc3", b"NaN", b"\xff\xfe"]
SAMPLES = [
    decode(encode_note(notes.OutputPiece("token", 1, 0, 4, body=b"text"))),
    decode(encode_call(files.Stage([Change("a", None, Entry("file", "0", 3))], pack([b"abc"])), 1)),
    to_frame(records.Output("cell", "stream", [2, 4], b"{}text")),
    to_frame(pack([b"a line of text\n" * 50, b""])),
    to_frame(pack([b"\x8f\x01\xe3"])),
]
READERS = [
    lambda frame: Envelope.of(frame).open(notes.OutputPiece | files.Stage),
    *(lambda frame, module=module: module.read(encode(*frame)) for module in (from_client, to_client, records)),
]


def damaged(chance):
    frames = chance.choices(SAMPLES, k=chance.randint(1, 3))
    odd = {key: chance.choice(ODD_VALUES) for key in ("sizes", "zstd") if chance.random() < 0.2}
    data = bytearray(b"".join(encode(head | odd, body) for head, body in frames))
    for _ in range(chance.randint(0, 3)):
        at, new = chance.randrange(len(data) + 1), chance.choice([chance.randbytes(1), chance.choice(ODD_BYTES), b""])
        data[at : at + chance.choice([0, len(new), chance.randint(0, 9)])] = new
    if len(data) > 8 and chance.random() < 0.3:  # with lengths that fit, so that the damage reaches the JSON
        head_size = min(int.from_bytes(data[:4], "big") + chance.choice([0, 0, 2000]), len(data) - 8)
        data[:8] = head_size.to_bytes(4, "big") + (len(data) - 8 - head_size).to_bytes(4, "big")
    return bytes(data)


def fuzz(seed, count):
    """Nothing but a `ProtocolError` is raised, and the readers agree. Returns how many streams were refused."""
    chance, refused = random.Random(seed), 0
    for _ in range(count):
        data, step = damaged(chance), chance.choice([1, 7, 100, 10_000])
        streamed, from_file, parser, file = [], [], FrameParser(), io.BytesIO(data)
        try:
            while frame := read_frame(file):
                from_file.append(frame)
        except ProtocolError:
            from_file, refused = None, refused + 1
        try:
            for start in range(0, len(data), step):
                streamed += parser.feed(data[start : start + step])
        except ProtocolError:
            assert from_file is None, data
        else:
            assert [(repr(head), bytes(body)) for head, body in streamed] == [(repr(h), b) for h, b in from_file], data
        with contextlib.suppress(ProtocolError):
            streamed.append(decode(data))
        for frame in streamed:
            for read in READERS:
                with contextlib.suppress(ProtocolError):
                    read(frame)
            with contextlib.suppress(ProtocolError):
                assert [len(part) for part in from_frame(frame, Packed).parts()] == frame.head["sizes"], data
    return refused


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    print(f"{count:,} damaged streams, of which {fuzz(1, count):,} were refused and none crashed a reader.")
