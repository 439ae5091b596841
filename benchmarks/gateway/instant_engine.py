"""Runs a stand-in engine that costs almost nothing, so that only the gateway is measured.

It sends a stream's first token at once and the rest at a steady rate. It prints its ports.
"""

import asyncio
import json
import re

REPLICAS = 8
TOKENS_PER_SECOND = 20
# Streams are spread over this many ticks, as a fleet's replicas don't step together.
_PHASES = 10


def _chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def _event(**fields):
    header = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 0, "model": "chat"}
    return _chunk(b"data: %s\n\n" % json.dumps(header | fields).encode())


_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_TOKEN = _event(choices=[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])
_END = _chunk(b"data: [DONE]\n\n") + _chunk(b"")
_streams = [set() for _ in range(_PHASES)]


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, _, body = self.received.partition(b"\r\n\r\n")
        if not body or len(body) < int(re.search(rb"Content-Length: (\d+)", head)[1]):
            return
        self.received = b""
        self.tokens = self.left = int(re.search(rb'"max_tokens": (\d+)', body[:200])[1])
        self.phase = min(_streams, key=len)
        self.phase.add(self)
        self.transport.write(_HEAD)
        self.send_token()

    def send_token(self):
        self.transport.write(_TOKEN)
        self.left -= 1
        if not self.left:
            self.phase.discard(self)
            usage = _event(choices=[], usage={"prompt_tokens": 1, "completion_tokens": self.tokens})
            asyncio.get_running_loop().call_later(0.002, self.transport.write, usage + _END)


async def main():
    loop = asyncio.get_running_loop()
    servers = [await loop.create_server(_Connection, "127.0.0.1", 0, backlog=4096) for _ in range(REPLICAS)]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    due = loop.time()
    while True:
        for phase in _streams:
            due += 1 / TOKENS_PER_SECOND / _PHASES
            await asyncio.sleep(due - loop.time())
            for stream in list(phase):
                stream.send_token()


if __name__ == "__main__":
    asyncio.run(main())
