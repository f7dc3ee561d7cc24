"""A way to a port on loopback that can be cut."""

import asyncio
import contextlib

from tests.rig.waiting import eventually


class Link:
    def __init__(self, port):
        self.open = True
        self._port = port
        self._writers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._forward, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await eventually(lambda: not self._writers)

    def cut(self):
        self.open = False
        for writer in self._writers:
            writer.transport.abort()

    async def _forward(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while self.open and (data := await reader.read(1 << 16)):
                writer.write(data)
        self._writers.remove(writer)
