"""Key and certificate files that change under a running server, one poll at a time."""

import itertools
import os
import signal
import ssl
from types import SimpleNamespace

import pytest

from ringserve.cli.key_file import read_keys
from ringserve.server.http import reloading
from ringserve.server.http.access import Access
from ringserve.server.http.file_watch import FileWatch
from ringserve.server.http.listener import RenewableContext, tls_context
from ringserve.server.http.reloading import Reloader, Source

KEYS = b"one: first-key\ntwo: second-key\n"


class Mounted:
    """A Secret as the kubelet lays it out, and a reloader that watches it."""

    def __init__(self, folder, certificates):
        self.folder, self._certificates, self._versions = folder, certificates, itertools.count()
        self.swap()
        keys, cert, key = paths = [folder / name for name in ("keys", "tls.crt", "tls.key")]
        for path in paths:
            path.symlink_to(f"..data/{path.name}")
        others = {"ca_certs": None, "cert_reqs": 0, "ciphers": None}
        self.keys = Source(lambda: read_keys(keys), keys)
        tls = Source(lambda: tls_context(certfile=cert, keyfile=key, **others), cert, key)
        self.access, self.tls = Access(self.keys.value), RenewableContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.current = tls.value
        self.reloader = Reloader(self.access, self.keys, SimpleNamespace(tls=self.tls), tls)

    def pem(self, name):
        return (self._certificates / name).read_bytes()

    def swap(self, keys=KEYS, cert="node.crt", key="node.key"):
        version = self.folder / f"..{next(self._versions)}"
        version.mkdir()
        for name, data in {
            "keys": keys,
            "tls.crt": self.pem(cert),
            "tls.key": self.pem(key),
        }.items():
            (version / name).write_bytes(data)
        (self.folder / "..tmp").symlink_to(version.name)
        (self.folder / "..tmp").replace(self.folder / "..data")

    def reloads(self, polls=10):
        return [self.reloader.reload() for _ in range(polls) if self.reloader.poll()]

    def owners(self, *keys):
        return [self.access.owner(key) for key in keys]


@pytest.fixture
def secret(tmp_path, certificates, monkeypatch):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0)
    handler = signal.getsignal(signal.SIGHUP)
    yield Mounted(tmp_path, certificates)
    signal.signal(signal.SIGHUP, handler)


def test_a_swapped_secret_is_read_once_and_an_equal_one_never(secret):
    old = secret.tls.current
    secret.swap()
    assert secret.reloads() == []
    secret.swap(b"one: new-key", "stranger.crt", "stranger.key")
    assert secret.reloads(3) == [{"two"}, set()]
    assert secret.owners("new-key", "first-key") == ["one", None]
    assert secret.tls.current is not old
    assert secret.reloads() == []


def test_a_bad_certificate_keeps_the_old_one_and_does_not_hold_up_the_keys(secret, caplog):
    old = secret.tls.current
    secret.swap(b"one: first-key\n", "stranger.crt")
    assert secret.reloads() == [{"two"}, None]
    assert secret.tls.current is old and "--ssl-keyfile" in caplog.text
    (secret.folder / "tls.key").write_bytes(secret.pem("stranger.key"))
    assert secret.reloads() == [set()] and secret.tls.current is not old


def test_a_key_file_that_is_cut_inside_any_line_changes_nothing(secret, caplog):
    for length in range(len(KEYS)):
        if not KEYS[:length].endswith(b"\n"):
            (secret.folder / "keys").write_bytes(KEYS[:length])
            assert secret.reloads() == [None]
            assert secret.owners("first-key", "second-key", "first") == ["one", "two", None]
    assert "does not end in a line break" in caplog.text and "first" not in caplog.text
    signal.raise_signal(signal.SIGHUP)
    assert secret.reloads() == [set()]


def test_a_chain_that_is_cut_after_any_line_of_a_certificate_changes_nothing(secret):
    old, lines = secret.tls.current, secret.pem("client.crt").splitlines(keepends=True)
    for count in range(1, len(lines)):
        (secret.folder / "tls.crt").write_bytes(secret.pem("node.crt") + b"".join(lines[:count]))
        assert secret.reloads() == [None] and secret.tls.current is old


def test_a_slow_writer_is_waited_for(secret):
    with (secret.folder / "keys").open("wb", buffering=0) as file:
        for line in (b"one: new-key\n", b"two: second-key\n"):
            file.write(line)
            assert secret.reloads(4) == []
    assert secret.reloads() == [set()]
    assert secret.owners("new-key", "second-key") == ["one", "two"]


def test_a_file_that_changes_while_it_is_read_is_read_again(secret, monkeypatch):
    def read_and_change():
        monkeypatch.setattr(secret.keys, "_read", read)
        keys = read()
        secret.swap(KEYS + b"three: third-key\n")
        return keys

    read = secret.keys._read
    monkeypatch.setattr(secret.keys, "_read", read_and_change)
    secret.swap(b"one: first-key\n")
    assert secret.reloads() == [None, set()]
    assert secret.owners("second-key", "third-key") == ["two", "three"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_is_gone_changes_nothing_and_its_successors_count(secret, encoding):
    path = (secret.folder / "keys").resolve()
    path.unlink()
    assert secret.reloads() == [None]
    for key in ("new-key", "newer-key"):
        path.write_bytes(f"one: {key}\r\ntwo: second-key\r\n".encode(encoding))
        assert secret.reloads() == [set()] and secret.owners(key) == ["one"]


def test_a_pipe_is_left_to_its_one_reader():
    reading, writing = os.pipe()
    os.write(writing, KEYS)
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert not FileWatch([f"/dev/fd/{reading}"]).poll()
        assert pipe.read() == KEYS
