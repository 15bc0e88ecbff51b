"""The server under test: a child process on loopback, with its files in a folder of ours."""

import contextlib
import os
import re
import secrets
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ringserve.errors import RingserveError

_READY = re.compile(r"^Serving .* at https?://\S+:(\d+)\n", re.MULTILINE)
_EXIT_SECONDS = 60
_AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
_MAKE_CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
    "-subj /CN=ringserve-verify -keyout tls.key -out tls.crt"
)


@dataclass(frozen=True)
class Setup:
    """How to start a server, and how to reach it."""

    flags: Sequence[str]
    tls: ssl.SSLContext | None


class Subject:
    def __init__(self, setup: Setup, folder: Path, environment: Mapping[str, str]) -> None:
        folder.mkdir()
        self.folder = folder
        self.tls = setup.tls
        self.key = secrets.token_hex(16)
        self.port = 0
        self.log_path = folder / "server.log"
        self.audit_path = folder / "audit.jsonl"
        self.outbound: set[str] = set()  # the peers of connections that it opened
        overrides = {
            "--host": "127.0.0.1",
            "--port": 0,
            "--api-key": self.key,
            "--audit-log": self.audit_path,  # the operator's chain is not ours to add to
            "--stream-idle-timeout": 0.2,
            "--max-streams": 8,
            "--shutdown-timeout": 0,
        }
        command = [sys.executable, "-m", "ringserve", "serve", *setup.flags]
        with self.log_path.open("wb") as log:
            self._child = subprocess.Popen(
                command + [f"{flag}={value}" for flag, value in overrides.items()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**environment, "TMPDIR": str(folder)},
            )

    @contextlib.contextmanager
    def running(self) -> Iterator["Subject"]:
        try:
            self._wait_until_ready()
            yield self
        finally:
            self._stop()

    def _wait_until_ready(self) -> None:
        while not (ready := _READY.search(self.log())):
            if self._child.poll() is not None:
                last_line = self.log().strip().rpartition("\n")[2]
                raise RingserveError(f"The server did not start. {last_line}")
            self.note_connections()
            time.sleep(0.1)
        self.port = int(ready[1])

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def processes(self) -> list[psutil.Process]:
        """The front end, the core, and then the core's ranks."""
        if self._child.poll() is not None:
            raise RingserveError(f"The server ended with status {self._child.returncode}.")
        server = psutil.Process(self._child.pid)
        return [server, *server.children(recursive=True)]

    @contextlib.contextmanager
    def stopped(self) -> Iterator[list[int]]:
        """Hold every process still, so that no copy can move out of a scan's way."""
        self.note_connections()
        processes = self.processes()
        with contextlib.ExitStack() as resume:
            for process in processes:
                process.suspend()
                resume.callback(process.resume)
            while any(each.status() not in _AT_REST for each in processes):
                time.sleep(0.001)
            yield [process.pid for process in processes]

    def note_connections(self) -> None:
        """Connections that it accepted, or that join two of its processes, are not outbound."""
        with contextlib.suppress(psutil.NoSuchProcess, RingserveError):
            sockets = [each for process in self.processes() for each in process.net_connections()]
            ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
            own = {each.laddr for each in sockets}
            for each in sockets:
                if each.raddr and each.laddr.port not in ports and each.raddr not in own:
                    self.outbound.add(f"{each.raddr.ip} port {each.raddr.port}")

    def _stop(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()


def with_tls(flags: Sequence[str], folder: Path, *, has_certificate: bool, mutual: bool) -> Setup:
    """The operator's TLS, with a throwaway certificate wherever we lack one."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_mode = ssl.CERT_NONE  # the peer is our own child, and the secrets are made up
    certificate, key = (os.fspath(folder / name) for name in ("tls.crt", "tls.key"))
    if mutual or not has_certificate:
        try:
            subprocess.run(_MAKE_CERTIFICATE.split(), cwd=folder, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            raise RingserveError(
                "The `openssl` program could not make a certificate for the check of TLS. Install "
                "it, or pass --ssl-certfile without --ssl-cert-reqs."
            ) from None
    if not has_certificate:
        flags = [*flags, "--ssl-certfile", certificate, "--ssl-keyfile", key]
    if mutual:
        flags = [*flags, "--ssl-ca-certs", certificate]
        client.load_cert_chain(certificate, key)
    return Setup(flags, client)
