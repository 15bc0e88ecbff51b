"""`ringserve serve`: check what can be checked, load the model, and serve until stopped."""

import argparse
import gc
import ssl
import sys
from contextlib import ExitStack, closing

from ringserve.cli.flags import add_engine_flags, engine_config
from ringserve.cli.server_flags import add_server_flags, allowed_origins, api_keys, notices
from ringserve.cli.values import joined
from ringserve.core.client import CoreProcess
from ringserve.errors import StartupError
from ringserve.privacy import process
from ringserve.privacy.audit_log import AuditLog
from ringserve.privacy.logs import configure_logging
from ringserve.privacy.promises import BROKEN_BY_FALLBACK, WARNING, broken_promises
from ringserve.request import sampling_overrides
from ringserve.server.fleet.credentials import Credentials
from ringserve.server.http.access import Access
from ringserve.server.http.listener import Listener, tls_context
from ringserve.server.http.reloading import Reloader, Source
from ringserve.server.settings import ServerSettings

_WITHOUT_PREFIX_CACHING = (
    "Chats: each turn over HTTP computes its whole history again, so the first token comes later "
    "as a chat grows. With --enable-prefix-caching a turn costs only its new tokens, as it does on "
    "a stream or a Responses socket."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_server_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = engine_config(args)
    settings = server_settings(args)
    sampling_overrides(config)  # a wrong value is refused before anything starts
    keys, origins = Source(lambda: api_keys(args), args.api_key_file), allowed_origins(args)
    tls = Source(lambda: _tls(args), args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs)
    listener = Listener(args.host, args.port, tls.value)
    access = Access(
        keys.value,
        allowed_origins=origins,
        allowed_hosts=joined(args.allowed_hosts),
        loopback=listener.loopback,
    )
    peers = _peers(args, listener, access)
    process.harden()
    _warn_or_refuse(broken_promises(config, settings.stores_responses), strict=args.strict_privacy)
    for notice in notices(args):
        _say(f"Note: {notice}")
    if not (listener.loopback or keys.value or args.ssl_cert_reqs == 2):
        _say(f"Warning: anyone who can reach {args.host} may use this server. Set --api-key.")
    configure_logging()
    reloader = Reloader(access, keys, listener, tls)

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
        if engine.ready.fell_back:
            _warn_or_refuse([BROKEN_BY_FALLBACK], strict=args.strict_privacy)
        for line in engine.startup_lines:
            _say(line)
        if not config.enable_prefix_caching:
            _say(_WITHOUT_PREFIX_CACHING)

        def on_ready() -> None:
            core.attach()
            process.settle()
            _say(f"Serving {settings.model_names[0]} at {listener.url}")

        service = Service(engine, settings, metrics, audit_log)
        serve(service, access, listener, reloader, on_ready, peers)
        return 0 if engine.healthy else 1


def server_settings(args: argparse.Namespace) -> ServerSettings:
    return ServerSettings(
        model_names=tuple(args.served_model_name or [args.model]),
        root_path=f"/{args.root_path.strip('/')}".rstrip("/"),
        shutdown_timeout=args.shutdown_timeout,
        shutdown_delay=args.shutdown_delay,
        log_level=args.uvicorn_log_level,
        openapi=not args.disable_fastapi_docs,
        allow_credentials=bool(args.allow_credentials),
        allowed_methods=joined(args.allowed_methods) or ["*"],
        allowed_headers=joined(args.allowed_headers) or ["*"],
        keep_alive=args.timeout_keep_alive,
        stores_responses=bool(args.enable_response_store),
        forces_usage=bool(args.enable_force_include_usage),
        names_tokens_by_id=bool(args.return_tokens_as_token_ids),
        hides_unusable_tools=bool(args.exclude_tools_when_tool_choice_none),
    )


def _warn_or_refuse(broken: list[str], *, strict: bool) -> None:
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


def _peers(args: argparse.Namespace, listener: Listener, access: Access) -> Credentials | None:
    if not args.peers:
        return None
    files = {"certfile": args.ssl_certfile, "keyfile": args.ssl_keyfile}
    urls, key_file = joined(args.peers), args.peer_key_file
    return Credentials(urls, key_file, listener, access, **files, ca_certs=args.ssl_ca_certs)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
