"""A slow or failing link to a server: a TCP proxy on loopback, in a process of its own."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from urllib.parse import urlsplit

CHUNK_BYTES = 1 << 18
CHUNKS_IN_FLIGHT = 256


class Link:
    """Delays each way by `delay` seconds, and cuts its connections every `cut_every` seconds.

    It ends with `close`, with its `with` block, or with this process.
    """

    def __init__(self, spec, delay=0.0, cut_every=None):
        address = urlsplit(spec)
        settings = json.dumps([address.port, delay, cut_every])
        self._process = subprocess.Popen(
            [sys.executable, __file__, settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        port = int(self._process.stdout.readline())
        self.spec = address._replace(netloc=f"127.0.0.1:{port}").geturl()

    def counts(self):
        """`cuts` of live connections, and `turns`: how often the client spoke after the server."""
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Proxy:
    def __init__(self, port, delay, cut_every):
        self.port = port
        self.delay = delay
        self.cut_every = cut_every
        self.writers = set()
        self.server_spoke_last = False
        self.counts = {"cuts": 0, "turns": 0}

    async def run(self):
        listener = await asyncio.start_server(self.carry, "127.0.0.1", 0)
        print(listener.sockets[0].getsockname()[1], flush=True)
        cutting = asyncio.create_task(self.cut())
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(self.counts), flush=True)
        cutting.cancel()

    async def cut(self):
        while self.cut_every:
            await asyncio.sleep(self.cut_every)
            self.counts["cuts"] += bool(self.writers)
            while self.writers:
                self.writers.pop().transport.abort()

    async def carry(self, from_client, to_client):
        with contextlib.closing(to_client), contextlib.suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
            self.writers |= {to_client, to_server}
            upward = asyncio.Queue(CHUNKS_IN_FLIGHT)
            downward = asyncio.Queue(CHUNKS_IN_FLIGHT)
            receiving = [
                asyncio.create_task(self.receive(from_client, upward, is_client=True)),
                asyncio.create_task(self.receive(from_server, downward, is_client=False)),
            ]
            delivering = [
                asyncio.create_task(self.deliver(upward, to_server, is_client=False)),
                asyncio.create_task(self.deliver(downward, to_client, is_client=True)),
            ]
            await asyncio.wait(delivering, return_when=asyncio.FIRST_COMPLETED)
            for task in receiving + delivering:
                task.cancel()
            self.writers -= {to_client, to_server}
            to_server.close()

    async def receive(self, reader, queue, is_client):
        with contextlib.suppress(OSError):
            while chunk := await reader.read(CHUNK_BYTES):
                if is_client and self.server_spoke_last:
                    self.server_spoke_last = False
                    self.counts["turns"] += 1
                await queue.put((time.monotonic() + self.delay, chunk))
        await queue.put(None)

    async def deliver(self, queue, writer, is_client):
        with contextlib.suppress(OSError):
            while item := await queue.get():
                due, chunk = item
                await asyncio.sleep(due - time.monotonic())
                self.server_spoke_last |= is_client
                writer.write(chunk)
                await writer.drain()


if __name__ == "__main__":
    asyncio.run(Proxy(*json.loads(sys.argv[1])).run())
