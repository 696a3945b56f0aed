import contextlib
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_gpuext.model.errors import ProtocolError
from jupyter_gpuext.protocol.frames import FrameParser, decode, encode, read_frame, split_body

from .fuzz import fuzz

frames = st.lists(st.tuples(st.dictionaries(st.text(), st.text() | st.integers()), st.binary()), max_size=6)


@given(frames, st.integers(1, 40))
def test_frames_survive_being_cut_anywhere(sent, step):
    data, parser = b"".join(encode(*frame) for frame in sent), FrameParser()
    received = [frame for start in range(0, len(data), step) for frame in parser.feed(data[start : start + step])]
    assert [(head, bytes(body)) for head, body in received] == sent


@given(st.binary(max_size=40), st.integers(0, 20), st.integers(0, 20))
def test_noise_gives_a_frame_or_a_protocol_error(noise, head_size, body_size):
    data = head_size.to_bytes(4, "big") + body_size.to_bytes(4, "big") + noise
    with contextlib.suppress(ProtocolError):
        assert all(isinstance(frame.head, dict) for frame in [*FrameParser().feed(data), decode(data)])


def test_a_huge_length_is_refused_before_its_bytes_arrive():
    with pytest.raises(ProtocolError, match="limit"):
        FrameParser().feed(b"\xff" * 8)


def test_a_file_that_ends_in_a_frame():
    file = io.BytesIO(encode({"n": 1}, b"whole") + encode({"n": 2}, b"cut")[:-1])
    assert (read_frame(file), read_frame(file)) == (({"n": 1}, b"whole"), None)


@pytest.mark.parametrize("sizes", [[-1], [2, 2]])
def test_parts_must_fit_the_body(sizes):
    with pytest.raises(ProtocolError):
        split_body(b"abc", sizes)


def test_damaged_streams_crash_no_reader():
    assert 1000 < fuzz(0, 10_000) < 9000
