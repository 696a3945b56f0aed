"""A loopback TCP proxy that can delay, slow, count, cut or silence what passes through it."""

import asyncio
import contextlib
import functools
import threading


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Proxy:
    def __init__(self, target_port, round_trip_s=0.0, bytes_per_s=None, *, listening=True):
        self._target, self.round_trip_s = target_port, round_trip_s
        #: In each direction. What exceeds it queues, as in a home router.
        self.bytes_per_s = bytes_per_s
        #: Both directions together.
        self.bytes_passed = 0
        self._writers = set()
        self._silenced = set()
        self._refusing = False
        self._loop, self._server = _loop(), None
        if listening:
            self.listen()

    def listen(self, host="127.0.0.1", port=0):
        self._server = self._do(asyncio.start_server(self._serve, host, port))
        self.port = self._server.sockets[0].getsockname()[1]

    def stop_listening(self):
        """Its address is closed, and what was on its way is lost."""
        self._loop.call_soon_threadsafe(self._server.close)
        self.drop_connections()

    def cut(self, *, refuse=False):
        """Reset every connection. With `refuse`, new ones too, until `restore`."""
        self._refusing = refuse
        self.drop_connections()

    def drop_connections(self):
        async def drop():
            for writer in list(self._writers):
                writer.transport.abort()

        self._do(drop())

    def silence(self):
        """The present connections pass nothing more, and never close. New ones are refused until `restore`."""
        self._refusing, self._silenced = True, set(self._writers)

    def restore(self):
        self._refusing = False

    def close(self):
        self._refusing = True
        self.stop_listening()

    def _do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    async def _serve(self, client_reader, client_writer):
        try:
            if self._refusing:
                raise ConnectionRefusedError
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._target)
        except OSError:
            client_writer.transport.abort()
            return
        self._writers |= {client_writer, server_writer}
        await asyncio.gather(self._carry(client_reader, server_writer), self._carry(server_reader, client_writer))
        self._writers -= {client_writer, server_writer}

    async def _carry(self, reader, writer):
        in_flight = asyncio.Queue()

        async def deliver():
            while (item := await in_flight.get())[1]:
                await asyncio.sleep(item[0] - self._loop.time())
                if writer not in self._silenced and not writer.is_closing():
                    self.bytes_passed += len(item[1])
                    writer.write(item[1])
            if writer not in self._silenced:
                writer.close()

        delivering, free_at = asyncio.ensure_future(deliver()), 0.0
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                free_at = max(free_at, self._loop.time()) + (len(data) / self.bytes_per_s if self.bytes_per_s else 0)
                in_flight.put_nowait((free_at + self.round_trip_s / 2, data))
        in_flight.put_nowait((0, b""))
        await delivering
