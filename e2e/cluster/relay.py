"""Carry TCP connections from sockets opened on the host to addresses in the cluster's network."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial

Address = tuple[str, int]


async def relay(routes: Mapping[socket.socket, Address]) -> None:
    """A socket stays in the network namespace where it was made, so no route joins the two."""
    servers = [await asyncio.start_server(partial(_carry, to), sock=sock) for sock, to in routes.items()]
    await asyncio.gather(*(server.serve_forever() for server in servers))


async def _carry(to: Address, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
    with closing(to_client), suppress(OSError):
        from_server, to_server = await asyncio.open_connection(*to)
        with closing(to_server):
            to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    while chunk := await source.read(1 << 16):
        sink.write(chunk)
        await sink.drain()
    sink.write_eof()
