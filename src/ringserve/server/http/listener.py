"""The port and the certificates, which are claimed and checked before the model loads."""

import errno
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from ringserve.errors import StartupError

_OP_CLEANSE_PLAINTEXT = 1 << 1  # OpenSSL zeroes each record once it was read; `ssl` lacks the name


class RenewableContext(ssl.SSLContext):
    """Gives each new connection the `current` certificates. Open connections keep theirs."""

    current: ssl.SSLContext

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*args, **kwargs)


class Listener:
    """A bound socket. Until it listens, connections are refused rather than left waiting."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        self.tls = None
        if tls is not None:
            self.tls = RenewableContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.current = tls
        with _explained_port(host, port):
            self._socket = _bind(host or "0.0.0.0", port)
        address, port = self._socket.getsockname()[:2]
        self.loopback = ipaddress.ip_address(address).is_loopback
        name = f"[{host}]" if ":" in host else host or address
        self.url = f"{'https' if tls else 'http'}://{name}:{port}"

    def listen(self) -> socket.socket:
        # Connections inherit the option, so that their TIME_WAIT does not hold up a restart.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _explained_port(*self._socket.getsockname()[:2]):
            self._socket.listen()
        return self._socket


@contextmanager
def _explained_port(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is in use. Stop what holds it, or pass another --port."
            ) from None
        reason = getattr(error, "strerror", "it is not a host name")
        raise StartupError(
            f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port."
        ) from None


def _bind(host: str, port: int) -> socket.socket:
    # IPv4 sorts first, which is what most clients mean by "localhost".
    family, kind, protocol, _, address = min(
        socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0]
    )
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family, kind, protocol))
        try:
            # Sockets that all set SO_REUSEADDR can share a port until one listens, so a second
            # server would learn of the clash only after loading its model.
            sock.bind(address)
        except OSError:  # perhaps only a predecessor's connections, in TIME_WAIT
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
        on_failure.pop_all()
    return sock


def tls_context(
    *,
    certfile: str | None,
    keyfile: str | None,
    ca_certs: str | None,
    cert_reqs: int,
    ciphers: str | None,
) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile is not None or ca_certs or cert_reqs or ciphers:
            raise StartupError("The --ssl- flags need --ssl-certfile, the server's certificate.")
        return None
    if cert_reqs and not ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")

    def refuse_password() -> NoReturn:
        raise StartupError("The TLS key is encrypted. Decrypt it with `openssl pkey`.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _explained(f"--ssl-certfile {certfile}", "it holds no PEM certificate"):
        # On its own first: load_cert_chain does not say which of its two files is at fault.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certfile)
    key_source = f"--ssl-certfile {certfile}" if keyfile is None else f"--ssl-keyfile {keyfile}"
    with _explained(key_source, "it holds no PEM key that belongs to the certificate"):
        context.load_cert_chain(certfile, keyfile, refuse_password)
    if ca_certs:
        with _explained(f"--ssl-ca-certs {ca_certs}", "it holds no PEM certificate"):
            context.load_verify_locations(ca_certs)
    if ciphers:
        with _explained("--ssl-ciphers", "it selects no cipher"):
            context.set_ciphers(ciphers)
    context.verify_mode = ssl.VerifyMode(cert_reqs)
    cleanse_plaintext(context)
    return context


def cleanse_plaintext(context: ssl.SSLContext) -> None:
    if ssl.OPENSSL_VERSION_INFO >= (3,):
        context.options |= _OP_CLEANSE_PLAINTEXT


@contextmanager
def _explained(flag: str, fault: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = getattr(error, "reason", None)
        detail = f" (OpenSSL: {reason})" if reason else ""
        raise StartupError(f"{flag} cannot be used: {fault}{detail}.") from None
    except OSError as error:
        raise StartupError(f"{flag} cannot be read: {error.strerror}.") from None
