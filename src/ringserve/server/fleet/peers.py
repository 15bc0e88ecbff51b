"""Finds and calls the replicas that --peers names, and no others."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from ringserve.errors import RequestError
from ringserve.server.fleet import limits
from ringserve.server.fleet.credentials import Credentials, PeerUrl, is_loopback
from ringserve.server.fleet.link import LinkError, PeerLink
from ringserve.server.fleet.messages import HandoverError, Ok, PeerMessage, Query
from ringserve.server.http.wiper import Wiper

logger = logging.getLogger(__name__)
_socket_logger = logging.getLogger(f"{__name__}.socket")
_socket_logger.setLevel(logging.CRITICAL)  # websockets would log frames, and each lost link

_Answer = TypeVar("_Answer", bound=PeerMessage)


@dataclass(frozen=True)
class Peer:
    url: PeerUrl
    address: str

    def __str__(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{host}:{self.url.port}"


@dataclass
class Answers(Generic[_Answer]):
    by_peer: dict[Peer, _Answer] = field(default_factory=dict)
    failures: list[LinkError] = field(default_factory=list)

    @property
    def doubt(self) -> LinkError | None:
        """The failure of a peer that may be running, and so may hold streams."""
        return next((each for each in self.failures if not each.is_gone), None)


class Peers:
    def __init__(self, credentials: Credentials, server_id: str, wiper: Wiper) -> None:
        self._credentials = credentials
        self._server_id = server_id
        self._wiper = wiper
        self._own: set[Peer] = set()  # the addresses that have turned out to be this replica's
        self._logged: set[tuple[str, str]] = set()

    async def ask(
        self,
        request: PeerMessage,
        kind: type[_Answer],
        is_enough: Callable[[_Answer], bool] = lambda answer: False,
    ) -> Answers[_Answer]:
        """Ask all peers at once, and then any that have appeared meanwhile."""
        answers: Answers[_Answer] = Answers()
        all_answered = asyncio.Event()
        asked: dict[Peer, asyncio.Future[None]] = {}
        calls: list[asyncio.Task[None]] = []

        async def call(peer: Peer) -> None:
            try:
                async with self.call(peer) as link:
                    if link.peer_id == self._server_id:
                        self._own.add(peer)
                        return
                    await link.send(request)
                    answers.by_peer[peer] = await link.receive(kind)
                    if isinstance(request, Query):  # the last Ok shows that it held arrivals back
                        asked[peer].set_result(None)
                        await all_answered.wait()
                        await link.send(Ok())
                        await link.receive(Ok)
            except RequestError as error:
                cause = f"it said: {error}".rstrip(".")
                answers.failures.append(error if isinstance(error, LinkError) else LinkError(cause))
            finally:
                if not asked[peer].done():
                    asked[peer].set_result(None)

        try:
            while new := await self._resolve(answers.failures) - asked.keys() - self._own:
                asked |= {peer: asyncio.Future() for peer in new}
                calls += [asyncio.create_task(call(peer)) for peer in new]
                while waiting := [each for each in asked.values() if not each.done()]:
                    await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                    if any(map(is_enough, answers.by_peer.values())):
                        return answers
            all_answered.set()
            await asyncio.gather(*calls)
            return answers
        finally:
            for each in calls:
                each.cancel()

    @contextlib.asynccontextmanager
    async def call(self, peer: Peer) -> AsyncIterator[PeerLink]:
        with contextlib.ExitStack() as stack:
            with self._explained(str(peer)):
                async with asyncio.timeout(limits.CONNECT_SECONDS):
                    connection = await self._connect(peer)
                    link = _link_over(connection)
                    stack.callback(self._wiper.wipe_soon, link, connection, connection.protocol)
                    stack.callback(connection.transport.abort)  # each request ends with an answer
                    await link.greet(self._credentials, self._server_id, is_caller=True)
            yield link

    async def _connect(self, peer: Peer) -> ClientConnection:
        url = peer.url
        if not (url.is_secure or is_loopback(peer.address)):
            raise LinkError("its address is beyond loopback, and needs https")
        family = socket.AF_INET6 if ":" in peer.address else socket.AF_INET
        with contextlib.ExitStack() as on_failure:
            # With a socket of our own, websockets uses no proxy and follows no redirect.
            sock = on_failure.enter_context(
                socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            )
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, (peer.address, url.port))
            on_failure.pop_all()
        return await connect(
            f"{'wss' if url.is_secure else 'ws'}://{peer}{limits.PATH}",
            sock=sock,
            ssl=self._credentials.tls() if url.is_secure else None,
            server_hostname=url.host if url.is_secure else None,
            proxy=None,
            compression=None,
            max_size=4 << 20,
            max_queue=4,
            open_timeout=None,
            ping_interval=None,
            logger=_socket_logger,
        )

    async def _resolve(self, failures: list[LinkError]) -> set[Peer]:
        peers: set[Peer] = set()

        async def resolve(url: PeerUrl) -> None:
            try:
                with self._explained(url.host):
                    async with asyncio.timeout(limits.CONNECT_SECONDS):
                        peers.update(Peer(url, address) for address in await _addresses(url))
            except LinkError as error:
                failures.append(error)

        await asyncio.gather(*map(resolve, self._credentials.urls))
        if len(peers) > limits.MAX_PEERS:
            raise HandoverError(f"--peers stands for more than {limits.MAX_PEERS} addresses.")
        return peers

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        """Only the log names the peer, since errors reach clients. It has each cause once."""
        try:
            yield
        except (OSError, EOFError, ValueError, WebSocketException) as error:
            failure = _explain(error)
            if not failure.is_gone and (name, failure.cause) not in self._logged:
                if len(self._logged) >= limits.MAX_PEERS:
                    self._logged.clear()
                self._logged.add((name, failure.cause))
                logger.warning("The peer %s could not be reached: %s.", name, failure.cause)
            raise LinkError(failure.cause, failure.is_gone) from None


async def _addresses(url: PeerUrl) -> set[str]:
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
    # A replica listens on one family, IPv4 if its name has both.
    family = min(each[0] for each in found)
    return {str(each[4][0]) for each in found if each[0] == family}


def _explain(error: Exception) -> LinkError:
    match error:
        case LinkError():
            return error
        case ConnectionRefusedError():
            return LinkError("nothing listens at its address", is_gone=True)
        case socket.gaierror():
            return LinkError("its name does not resolve", is_gone=error.errno == socket.EAI_NONAME)
        case TimeoutError():
            return LinkError(f"it did not answer in {limits.CONNECT_SECONDS:g} s")
        case ssl.SSLCertVerificationError():
            return LinkError("its certificate is not trusted, or lacks the name in --peers")
        case InvalidStatus():
            status = error.response.status_code
            return LinkError(f"it answered HTTP {status}; check that it runs with --peers")
    return LinkError(f"the connection failed ({type(error).__name__})")


def _link_over(connection: ClientConnection) -> PeerLink:
    async def send(data: bytes) -> None:
        try:
            await connection.send(data)
        except ConnectionClosed:
            raise LinkError("the link closed") from None

    async def receive() -> bytes:
        try:
            return await connection.recv(decode=False)
        except ConnectionClosed:
            raise LinkError("the link closed") from None

    return PeerLink(send, receive)
