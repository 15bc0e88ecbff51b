"""Ranks on a Ray cluster: `--distributed-executor-backend ray`.

Ray only places the ranks. Each actor starts its rank as a process of its own, which has a direct
connection to the server. So no token passes through Ray, whose objects and logs can reach disk.
"""

import contextlib
import fcntl
import hmac
import logging
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from typing import Any

from ringserve.errors import StartupError
from ringserve.execution.ranks.process import EXIT_SECONDS, Placement, RankProcess
from ringserve.privacy.allocator import why_not_wiping, wiping_environment

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_PLACEMENT_SECONDS = 60
_STRICT_PLACEMENT_SECONDS = 5
_ACTOR_SECONDS = 300
_CONNECT_SECONDS = 10
_ORPHAN_MILLISECONDS = 7000  # without an acknowledgement, after which a rank gives the server up
_SIOCGIFADDR = 0x8915


class RankActor:
    """Lives on the rank's host."""

    def listen(self, serves_store: bool) -> dict[str, Any]:
        self._host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._secret = secrets.token_bytes(32)
        self._listener = socket.create_server((self._host, 0))
        self._store = socket.create_server((self._host, 0)) if serves_store else None
        return {
            "host": self._host,
            "port": self._listener.getsockname()[1],
            "store_port": self._store and self._store.getsockname()[1],
            "secret": self._secret,
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        }

    def start(self, rank: int, gpus: str, wiping: bool) -> None:
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpus}
        if interface := _interface_of(self._host):
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)
            environment.setdefault("NCCL_SOCKET_IFNAME", interface)
        if wiping:
            environment = wiping_environment(environment)
        with self._listener, self._accept() as connection, self._store or contextlib.nullcontext():
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _ORPHAN_MILLISECONDS)
            store = self._store.fileno() if self._store else None
            self._process = RankProcess(rank, connection.fileno(), store, environment)

    def exit_reason(self) -> str:
        return self._process.exit_reason()

    def stop(self) -> None:
        self._process.stop(EXIT_SECONDS)

    def _accept(self) -> socket.socket:
        """The first connection that knows the secret."""
        self._listener.settimeout(_CONNECT_SECONDS)
        while True:
            connection, _ = self._listener.accept()
            connection.settimeout(_CONNECT_SECONDS)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(connection.recv(len(self._secret)), self._secret):
                    connection.settimeout(None)
                    return connection
            connection.close()


class RaySpawner:
    def __init__(self, backend: str, count: int, stage_size: int) -> None:
        _join_cluster()
        resources = ray.cluster_resources()
        self.backend = backend if backend != "auto" else "cuda" if "GPU" in resources else "cpu"
        self.placements: list[Placement] = []
        self._actors: list[Any] = []
        self._groups: list[Any] = []
        unit = "GPU" if self.backend == "cuda" else "CPU"
        if (available := int(resources.get(unit, 0))) < count:
            raise StartupError(
                f"{count} ranks need {count} {unit}s, and the Ray cluster has {available}; "
                "add nodes with `ray start --address`, or lower the parallel sizes."
            )
        try:
            with _startup_errors():
                self._reserve(unit, count, stage_size)
                self._start(unit)
        except BaseException:
            self.stop()
            raise

    def exit_reason(self, rank: int) -> str:
        try:
            return str(ray.get(self._actors[rank].exit_reason.remote(), timeout=EXIT_SECONDS))
        except ray.exceptions.RayError:
            return "has gone, with its Ray node or the link to it"

    def stop(self) -> None:
        actors, self._actors = self._actors, []
        if actors:
            stops = [actor.stop.remote() for actor in actors]
            ray.wait(stops, num_returns=len(stops), timeout=EXIT_SECONDS)
        self._release()

    def _reserve(self, unit: str, count: int, stage_size: int) -> None:
        """GPUs want the fast links inside a host, and CPUs the memory bandwidth of every host."""

        def place(size: int, strategy: str, seconds: float) -> bool:
            self._release()
            for _ in range(count // size):
                self._groups.append(ray.util.placement_group([{unit: 1}] * size, strategy))
            return all(group.wait(seconds) for group in self._groups)

        # PACK alone fills one host before the next, even if that splits a tensor-parallel group.
        strict = unit == "GPU" and stage_size > 1
        if strict and place(stage_size, "STRICT_PACK", _STRICT_PLACEMENT_SECONDS):
            return
        if not place(count, "PACK" if unit == "GPU" else "SPREAD", _PLACEMENT_SECONDS):
            raise StartupError(
                f"The Ray cluster did not free {count} {unit}s in {_PLACEMENT_SECONDS} seconds; "
                "see what holds them with `ray status`."
            )

    def _release(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())

    def _start(self, unit: str) -> None:
        members = ray.nodes()  # type: ignore[no-untyped-call]
        hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in members}
        bundles = [
            (hosts[node], group, bundle)
            for group in self._groups
            for bundle, node in ray.util.placement_group_table(group)["bundles_to_node_id"].items()
        ]
        self._actors = [
            ray.remote(RankActor)
            .options(
                num_cpus=int(unit == "CPU"),
                num_gpus=int(unit == "GPU"),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            )
            .remote()
            # Neighbours in rank order share a stage, so they should share a host.
            for _, group, bundle in sorted(bundles, key=lambda bundle: bundle[0])
        ]
        calls = [actor.listen.remote(rank == 0) for rank, actor in enumerate(self._actors)]
        endpoints = ray.get(calls, timeout=_ACTOR_SECONDS)
        self.store_address: tuple[str, int] | None = (
            endpoints[0]["host"],
            endpoints[0]["store_port"],
        )
        calls = []
        for rank, (actor, endpoint) in enumerate(zip(self._actors, endpoints, strict=True)):
            connection = socket.create_connection(
                (endpoint["host"], endpoint["port"]), _CONNECT_SECONDS
            )
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(endpoint["secret"])
            # NCCL goes from GPU to GPU only where a rank sees its neighbours'.
            neighbours = [other for other in endpoints if other["host"] == endpoint["host"]]
            gpus = ",".join(other["gpus"] for other in neighbours) if unit == "GPU" else ""
            index = neighbours.index(endpoint)
            self.placements.append(
                Placement(connection=connection, host=endpoint["host"], device_index=index)
            )
            calls.append(actor.start.remote(rank, gpus, why_not_wiping() is None))
        ray.get(calls, timeout=_ACTOR_SECONDS)


def _join_cluster() -> None:
    try:
        ray.init(
            address="auto",  # RAY_ADDRESS, or the cluster that this host was last joined to
            ignore_reinit_error=True,
            logging_level=logging.ERROR,
        )
    except ConnectionError:
        raise StartupError(
            "No Ray cluster was found; run `ray start --head --disable-usage-stats` on this "
            "host, or join it to one with `ray start --address`."
        ) from None
    except ray.exceptions.RayError as error:
        raise StartupError(
            f"Ray refused the connection ({type(error).__name__}); give the server the cluster's "
            "RAY_AUTH_MODE and token."
        ) from None


@contextlib.contextmanager
def _startup_errors() -> Iterator[None]:
    try:
        yield
    except (ray.exceptions.RayError, OSError) as error:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise StartupError(
            f"The ranks could not be started on Ray ({cause}); check that every host has this "
            "version of ringserve, and can reach the others on any port."
        ) from None


def _interface_of(address: str) -> str | None:
    """Gloo and NCCL want an interface's name, and would guess it from the host's name."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
