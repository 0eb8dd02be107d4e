"""A proxy on loopback that counts every client's requests to S3 and Glue, and can make each take longer."""

import asyncio
import re
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from lakehouse_tests.support.environment import free_port, running

# No client sends a request before the last one's answer, so each begins a read.
REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1\.1\r\n")
GLUE = re.compile(rb"(?i)\r\nx-amz-target: AWSGlue\.(\w+)")


class Proxy(NamedTuple):
    url: str
    folder: Path

    @contextmanager
    def counting(self, delay_ms=0):
        """Yield a list. After the block it has its requests, as `PUT /bucket/key` or `Glue GetTable`."""
        requests, log, delay = [], self.folder / "requests", self.folder / "delay"
        log.write_text("")
        delay.write_text(str(delay_ms))
        try:
            yield requests
        finally:
            delay.write_text("0")
            requests += log.read_text().splitlines()


@contextmanager
def proxying(url, glue_url=None):
    """Yield a proxy for the server at `url`. With `glue_url`, Glue's requests go to that one."""
    port, targets = free_port(), [urlsplit(one).port for one in (url, glue_url or url)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "delay").write_text("0")
        with running([sys.executable, "-m", __name__, folder, port, *targets], port):
            yield Proxy(f"http://127.0.0.1:{port}", Path(folder))


async def _serve(folder, port, s3_port, glue_port):
    log = (folder / "requests").open("ab", buffering=0)

    async def answer(from_server, to_client):
        with suppress(ConnectionError):
            while data := await from_server.read(2**20):
                to_client.write(data)
                await to_client.drain()
        to_client.close()

    async def connect(from_client, to_client):
        to_servers, answers = {}, []  # Java sends to both services over one connection
        with suppress(ConnectionError):
            while data := await from_client.read(2**20):
                if request := REQUEST.match(data):
                    glue = GLUE.search(data)
                    log.write(b"%b %b\n" % ((b"Glue", glue[1]) if glue else request.groups()))
                    await asyncio.sleep(float((folder / "delay").read_text() or 0) / 1000)
                    if (target := glue_port if glue else s3_port) not in to_servers:
                        from_server, to_servers[target] = await asyncio.open_connection("127.0.0.1", target)
                        answers.append(asyncio.create_task(answer(from_server, to_client)))
                to_servers[target].write(data)
                await to_servers[target].drain()
        for writer in [to_client, *to_servers.values()]:
            writer.close()
        await asyncio.gather(*answers)

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), *map(int, sys.argv[2:])))
