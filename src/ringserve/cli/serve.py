"""`ringserve serve`: check what can be checked, load the model, and serve until stopped."""

import argparse
import gc
import ssl
import sys
from contextlib import ExitStack, closing

from ringserve.cli.flags import add_engine_flags, engine_config
from ringserve.cli.server_flags import add_server_flags, allowed_origins, api_keys, notices
from ringserve.config import EngineConfig
from ringserve.core.client import CoreProcess
from ringserve.errors import StartupError
from ringserve.privacy import process
from ringserve.privacy.audit_log import AuditLog
from ringserve.privacy.logs import configure_logging
from ringserve.privacy.promises import WARNING, broken_promises
from ringserve.request import sampling_overrides
from ringserve.server.http.access import Access
from ringserve.server.http.listener import Listener, tls_context
from ringserve.server.http.reloading import Reloader
from ringserve.server.settings import ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_server_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = engine_config(args)
    settings = server_settings(args)
    sampling_overrides(config)  # a wrong value is refused before anything starts
    keys, origins = api_keys(args), allowed_origins(args)
    listener = Listener(args.host, args.port, _tls(args))
    access = Access(
        keys,
        allowed_origins=origins,
        allowed_hosts=[name for given in args.allowed_hosts or () for name in given],
        loopback=listener.loopback,
    )
    _protect(config, strict=bool(args.strict_privacy))
    for notice in notices(args):
        _say(f"Note: {notice}")
    if not (listener.loopback or keys or args.ssl_cert_reqs == 2):
        _say(f"Warning: anyone who can reach {args.host} may use this server. Set --api-key.")
    configure_logging()
    reloader = Reloader(access, lambda: api_keys(args), listener, lambda: _tls(args))

    gc.disable()  # until `settle`: start-up makes many objects, and little garbage
    with ExitStack() as stack:
        audit_log = args.audit_log and stack.enter_context(closing(AuditLog(args.audit_log)))
        core = CoreProcess(config)
        stack.callback(core.close, timeout=1)
        # Imported while the core loads the model.
        from ringserve.frontend.engine import Engine
        from ringserve.server.lifecycle import serve
        from ringserve.server.metrics import Metrics
        from ringserve.server.service import Service

        metrics = Metrics(settings.model_names[0])
        engine = stack.enter_context(closing(Engine(config, metrics, core)))
        for line in engine.startup_lines:
            _say(line)

        def on_ready() -> None:
            core.attach()
            process.settle()
            _say(f"Serving {settings.model_names[0]} at {listener.url}")

        serve(Service(engine, settings, metrics, audit_log), access, listener, reloader, on_ready)
        return 0 if engine.healthy else 1


def server_settings(args: argparse.Namespace) -> ServerSettings:
    return ServerSettings(
        model_names=tuple(args.served_model_name or [args.model]),
        root_path=f"/{args.root_path.strip('/')}".rstrip("/"),
        shutdown_timeout=args.shutdown_timeout,
        log_level=args.uvicorn_log_level,
        openapi=not args.disable_fastapi_docs,
        allow_credentials=bool(args.allow_credentials),
    )


def _protect(config: EngineConfig, *, strict: bool) -> None:
    process.harden()
    broken = broken_promises(config)
    if strict and broken:
        raise StartupError(f"--strict-privacy cannot be kept: {'; '.join(broken)}.")
    for promise in broken:
        _say(f"{WARNING}{promise}.")


def _tls(args: argparse.Namespace) -> ssl.SSLContext | None:
    return tls_context(
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        ca_certs=args.ssl_ca_certs,
        cert_reqs=args.ssl_cert_reqs,
        ciphers=args.ssl_ciphers,
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
