import asyncio
import itertools

from jupyter_gpuext.providers import http


def test_an_interrupt_at_any_instant_of_a_request_is_passed_on():
    """One that is lost leaves `attach` waiting for a box, which is billed, after the user has called it off."""

    async def answer(reader, writer):
        await reader.read(1000)
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        writer.close()

    async def interrupt_at_each_turn():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
            for turns in itertools.count():
                request = asyncio.ensure_future(http.send("GET", url, {}, title="A cloud"))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not request.cancel():
                    break
                await asyncio.wait([request])
                assert request.cancelled(), f"after {turns} turns of the event loop"
            return request.result()

    assert asyncio.run(interrupt_at_each_turn()).status == 200
