"""Real nginx and HAProxy, on the configurations in deploy/ with only the site's details changed."""

import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.programs import debian_program
from tests.support.server import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
REPLICA_NAME = "replicas.example"  # that the replicas' certificate must have


@dataclass
class Balancer:
    url: str
    folder: Path  # of its logs and temporary files

    @property
    def ws_url(self):
        return self.url.replace("http", "ws", 1)

    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def nginx(urls, pair=None, round_robin=False):
    """Balance the replicas at `urls`, which need not be up yet.

    `pair` is a certificate's path without `.crt` or `.key`, for both hops. Without it, neither
    hop has TLS.
    """
    program = debian_program("nginx", "nginx", "usr/sbin")
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        folder.chmod(0o755)  # the workers run as another user
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        temporary = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
        changes = {
            r"(?: +server 10\.0\.0\.\d:8000(.*)\n)+": _each(urls, r"server {1}\1"),
            "listen 443": f"listen 127.0.0.1:{port}",
            "/run/|/var/log/nginx/": f"{folder}/",
            "worker_processes auto;\nworker_rlimit_nofile .*": "worker_processes 1;",
            "\nhttp {": f"\nhttp {{{temporary}",
        }
        if round_robin:
            changes[" +least_conn;.*\n"] = ""
        if pair is None:
            changes |= {r" ssl(?=;)| +(proxy_)?ssl_.*\n": "", "https://": "http://"}
        else:
            changes["/etc/nginx/tls/(tls|replicas-ca)"] = str(pair)
        config = _changed(DEPLOY / "nginx/nginx.conf", changes, folder)
        with _running([program, "-c", config, "-g", "daemon off;"], folder, port):
            yield Balancer(f"{'https' if pair else 'http'}://127.0.0.1:{port}", folder)


@contextmanager
def haproxy(urls, pair):
    """As `nginx`, always with TLS."""
    if not (program := shutil.which("haproxy")):
        pytest.skip("needs haproxy")
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        parts = [Path(f"{pair}.{suffix}").read_text() for suffix in ("crt", "key")]
        (folder / "tls.pem").write_text("".join(parts))
        changes = {
            r"(?: +server replica-\d .*\n)+": _each(urls, "server replica-{0} {1}"),
            "bind :443": f"bind 127.0.0.1:{port}",
            "maxconn 8192": "maxconn 400",  # within the usual limit of open files
            "/etc/haproxy/tls/replicas-ca": str(pair),
            "/etc/haproxy/tls": str(folder),
        }
        config = _changed(DEPLOY / "haproxy/haproxy.cfg", changes, folder)
        with _running([program, "-f", config], folder, port):
            yield Balancer(f"https://127.0.0.1:{port}", folder)


def _each(urls, line):
    return "".join(f"    {line.format(n, urlsplit(url).netloc)}\n" for n, url in enumerate(urls))


def _changed(path, changes, folder):
    text = path.read_text()
    for pattern, replacement in changes.items():
        text, count = re.subn(pattern, replacement, text)
        assert count, f"{path.name} no longer has {pattern}"
    (folder / path.name).write_text(text)
    return folder / path.name


@contextmanager
def _running(command, folder, port):
    def listens():
        assert process.poll() is None, (folder / "stderr.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "stderr.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(listens)
            yield
        finally:
            process.terminate()
