"""A persistent socket that carries msgspec messages of one declared type each way.

A listener serves one peer, which must prove that it knows the engine's secret, and then closes.
A peer's death shows at once as the end of its channel.
"""

import asyncio
import hmac
import secrets
import socket
from typing import Any, Generic, Self, TypeVar

import msgspec

T = TypeVar("T")
Address = tuple[str, int]

_CHALLENGE_BYTES = 32
_HANDSHAKE_SECONDS = 600  # The peer may only be starved of CPU.
_READ_AHEAD = 8 << 20  # so that a tensor keeps coming while its reader computes


class ChannelClosedError(ConnectionError):
    pass


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


class Channel(Generic[T]):
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any, peer: str
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._peer = peer
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._held: list[bytes] | None = None
        # Otherwise uvloop sends at the end of its turn, which may be a whole forward later.
        writer.transport.set_write_buffer_limits(0)

    @classmethod
    async def connect(cls, address: Address, secret: bytes, incoming: Any, peer: str) -> Self:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            reader, writer = await asyncio.open_connection(*address, limit=_READ_AHEAD)
            writer.write(_proof(secret, await reader.readexactly(_CHALLENGE_BYTES)))
        return cls(reader, writer, incoming, peer)

    def send(self, message: object) -> None:
        """Never waits: steps in flight and requests admitted bound what can be buffered."""
        if self._held is None:
            self._write(frame(message))
            return
        if not self._held:
            asyncio.get_running_loop().call_soon(self._flush, self._held)
        self._held.append(frame(message))

    def batch_sends(self) -> None:
        """From now on, what is sent in one turn of the event loop arrives together."""
        self._held = []

    def _flush(self, frames: list[bytes]) -> None:
        self._write(b"".join(frames))
        frames.clear()

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():  # If it is, `receive` says so.
            self._writer.write(data)

    async def receive(self) -> T:
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return self._decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError) as error:
            raise ChannelClosedError(f"lost the connection to {self._peer}") from error

    def duplicate_socket(self) -> socket.socket:
        """For a thread to send frames on, and to close. Then `send` must not be used."""
        own = self._writer.get_extra_info("socket")
        return socket.fromfd(own.fileno(), own.family, own.type)

    def close(self) -> None:
        self._writer.transport.abort()


class Listener:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._server: asyncio.Server | None = None
        self._peers: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]]
        self._peers = asyncio.Queue()

    async def open(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._greet, host, 0, limit=_READ_AHEAD)
        return host, self._server.sockets[0].getsockname()[1]

    async def accept(self, incoming: Any, peer: str) -> Channel[Any]:
        """The first peer, after which no other is let in."""
        try:
            return await self.next_peer(incoming, peer)
        finally:
            self.close()

    async def next_peer(self, incoming: Any, peer: str) -> Channel[Any]:
        return Channel(*await self._peers.get(), incoming, peer)

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        expected = _proof(self._secret, challenge)
        writer.write(challenge)
        try:
            answer = await asyncio.wait_for(reader.readexactly(len(expected)), _HANDSHAKE_SECONDS)
        except (asyncio.IncompleteReadError, OSError):
            answer = b""
        if hmac.compare_digest(answer, expected):
            self._peers.put_nowait((reader, writer))
        else:
            writer.transport.abort()


def _proof(secret: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, challenge, "sha256")


class Mesh:
    """A channel from one rank to each other rank. The higher rank of a pair connects."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._listeners: dict[int, Listener] = {}
        self.peers: dict[int, Channel[bytes]] = {}

    async def open(self, host: str, higher: range) -> dict[int, Address]:
        self._listeners = {rank: Listener(self._secret) for rank in higher}
        return {rank: await listener.open(host) for rank, listener in self._listeners.items()}

    async def join(self, lower: list[Address]) -> None:
        for rank, address in enumerate(lower):
            self.peers[rank] = await Channel.connect(address, self._secret, bytes, f"shard {rank}")
        for rank, listener in self._listeners.items():
            self.peers[rank] = await listener.accept(bytes, f"shard {rank}")

    def close(self) -> None:
        for listener in self._listeners.values():
            listener.close()
        for channel in self.peers.values():
            channel.close()
