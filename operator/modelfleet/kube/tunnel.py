"""Forwards a port on this machine's loopback to a pod, as `kubectl port-forward` does.

A port-forward goes through the kubelet, so it needs no route to pods and passes network policies.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from modelfleet.api import kinds
from modelfleet.api.base import Json
from modelfleet.kube.client import Kube, cause_of

# A frame's first byte is its channel, and each channel's first frame only names the port.
_PROTOCOL = "v4.channel.k8s.io"
_DATA, _ERRORS = b"\0", b"\1"


@dataclass
class Tunnel:
    url: str = ""
    fault: str | None = None
    """Why the last failed connection failed, or None if none has."""


@asynccontextmanager
async def tunnel_to(kube: Kube, pod: Json, port: int) -> AsyncIterator[Tunnel]:
    """Listen on a free local port, and carry each connection to the pod over its own WebSocket."""
    path = f"{kinds.PODS.path(pod['metadata']['namespace'], pod['metadata']['name'])}/portforward"
    tunnel, carriers = Tunnel(), set[asyncio.Task[None]]()

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with kube.websocket(path, {"ports": str(port)}, _PROTOCOL) as socket:
                sending = asyncio.create_task(_to_pod(reader, socket))
                try:
                    await _from_pod(socket, writer, tunnel)
                finally:
                    sending.cancel()
        except aiohttp.WSServerHandshakeError as error:
            hint = " It needs get and create on pods/portforward." if error.status == 403 else ""
            tunnel.fault = f"The API server answered {error.status} to a port-forward.{hint}"
        except (aiohttp.ClientError, OSError) as error:
            tunnel.fault = f"The port-forward failed: {cause_of(error)}."
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        carriers.add(task := asyncio.create_task(carry(reader, writer)))
        task.add_done_callback(carriers.discard)

    server = await asyncio.start_server(accept, "127.0.0.1", 0, backlog=4096)
    tunnel.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield tunnel
    finally:
        server.close()
        for task in carriers:
            task.cancel()
        await asyncio.gather(*carriers, return_exceptions=True)


async def _to_pod(reader: asyncio.StreamReader, socket: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(aiohttp.ClientError, OSError):
        while data := await reader.read(2**16):
            await socket.send_bytes(_DATA + data)
    await socket.close()


async def _from_pod(
    socket: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter, tunnel: Tunnel
) -> None:
    opened = set()
    async for frame in socket:
        if frame.type != aiohttp.WSMsgType.BINARY:
            return
        channel, data = frame.data[:1], frame.data[1:]
        if channel not in opened:
            opened.add(channel)
            data = data[2:]
        if channel == _ERRORS and data:
            tunnel.fault = f"The port-forward failed: {data[:300].decode(errors='replace')}"
            return
        writer.write(data)
        await writer.drain()
