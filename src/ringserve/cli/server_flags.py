"""The flags that only `serve` has."""

import argparse
import os
from pathlib import Path
from urllib.parse import urlsplit

from ringserve.backends import resolve_backend
from ringserve.cli.key_file import read_keys
from ringserve.cli.parser import FlagParser
from ringserve.cli.values import count, joined, number, one_of, words
from ringserve.errors import StartupError
from ringserve.server.http.keys import Key, is_sendable, numbered_keys

_SWITCH = argparse.BooleanOptionalAction
_NO_LOG = "has no effect: requests are never logged"

# vLLM's switches that change nothing here, and what start-up says about each.
_IDLE_SWITCHES = {
    "--disable-custom-all-reduce": "has no effect: all-reduce is always torch.distributed's",
    "--trust-remote-code": "has no effect: no remote code is ever run",
    "--disable-log-requests": _NO_LOG,
    "--disable-uvicorn-access-log": _NO_LOG,
    "--disable-log-stats": "has no effect: statistics are never logged, and /metrics stays on",
}
# vLLM's switches for what is always so here. They have no --no- form.
_STANDING_SWITCHES = {
    "--no-enable-log-requests": _NO_LOG,
    "--enable-chunked-prefill": "has no effect: prefill is always chunked",
    "--enable-request-id-headers": "has no effect: every reply has an X-Request-Id",
    "--enable-prompt-tokens-details": "has no effect: usage always has the details",
}


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    if isinstance(parser, FlagParser):
        parser.takes_idle_flags = True
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=count(0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    add("--served-model-name", nargs="+", metavar="NAME", help="replies carry the first name")
    add("--root-path", default="", metavar="PATH", help="the prefix under which a proxy serves us")
    add(
        "--shutdown-timeout",
        type=number(0),
        default=25.0,
        metavar="SECONDS",
        help="how long work may go on after SIGTERM (default: 25)",
    )
    add(
        "--shutdown-delay",
        type=number(0, 86_400),
        default=0.0,
        metavar="SECONDS",
        help="of normal service after SIGTERM, with /ready failing (default: 0)",
    )
    add(
        "--uvicorn-log-level",
        type=one_of("critical", "error", "warning", "info", "debug", "trace"),
        default="warning",
        metavar="LEVEL",
        help="critical, error, warning or info (default: warning)",
    )
    add("--disable-fastapi-docs", action=_SWITCH, help="do not serve /openapi.json")
    add(
        "--timeout-keep-alive",
        type=number(0, 86_400),
        default=os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE") or "5",
        metavar="SECONDS",
        help="for an idle connection (default: $VLLM_HTTP_TIMEOUT_KEEP_ALIVE, or 5)",
    )

    add = parser.add_argument_group("replies").add_argument
    add("--enable-response-store", action=_SWITCH, help="keep Responses until --prefix-cache-ttl")
    add("--enable-force-include-usage", action=_SWITCH, help="put usage in every streamed chunk")
    add("--return-tokens-as-token-ids", action=_SWITCH, help="name tokens token_id:N in logprobs")
    add(
        "--exclude-tools-when-tool-choice-none",
        action=_SWITCH,
        help='leave tools out of the prompt when tool_choice is "none"',
    )

    add = parser.add_argument_group("access").add_argument
    add("--api-key", nargs="+", metavar="KEY", help="(default: $VLLM_API_KEY)")
    add("--api-key-file", type=Path, metavar="FILE", help="keys with names and limits, as YAML")
    add("--allowed-origins", nargs="+", type=words, metavar="ORIGIN", help="sites that may call")
    for name in ("methods", "headers"):
        add(f"--allowed-{name}", nargs="+", type=words, metavar="NAME", help="that those may use")
    add("--allow-credentials", action=_SWITCH, help="let those sites send cookies")
    add("--allowed-hosts", nargs="+", type=words, metavar="NAME", help="this server's own names")
    add("--ssl-certfile", metavar="FILE", help="serve TLS with this PEM certificate chain")
    add("--ssl-keyfile", metavar="FILE", help="its private key, unless it is in the same file")
    add(
        "--ssl-ca-certs", metavar="FILE", help="the authorities of clients' and peers' certificates"
    )
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        default=0,
        help="clients' certificates are 0 not asked for, 1 optional, 2 required",
    )
    add("--ssl-ciphers", metavar="LIST", help="OpenSSL's cipher list for TLS 1.2")

    add = parser.add_argument_group("fleet").add_argument
    add("--peers", nargs="+", type=words, metavar="URL", help="replicas that streams may move to")
    add("--peer-key-file", type=Path, metavar="FILE", help="the secret that the replicas share")

    add = parser.add_argument_group("privacy").add_argument
    add("--audit-log", type=Path, metavar="FILE", help="record who asked when, without content")
    add("--strict-privacy", action=_SWITCH, help="refuse to start unless every promise holds")

    add = parser.add_argument_group("accepted so that vLLM's launch lines work").add_argument
    add("--tokenizer-mode", type=one_of("auto", "hf", lacking=("",)), metavar="auto")
    add("--swap-space", type=number(0), metavar="GIB")
    for flag in _IDLE_SWITCHES:
        add(flag, action=_SWITCH)
    for flag in _STANDING_SWITCHES:
        add(flag, action="store_true")


def notices(args: argparse.Namespace) -> list[str]:
    """One line for each flag that was given and changes nothing."""
    lines = [
        f"{flag} {notice}."
        for flag, notice in (_IDLE_SWITCHES | _STANDING_SWITCHES).items()
        if getattr(args, flag.removeprefix("--").replace("-", "_"))
    ]
    lines += dict.fromkeys(getattr(args, "idle_notices", ()))
    on_cpu = resolve_backend(args.backend) != "cuda"
    if args.enforce_eager and on_cpu:
        lines.append("--enforce-eager has no effect on a CPU.")
    if args.gpu_memory_utilization is not None and on_cpu:
        lines.append(
            "--gpu-memory-utilization has no effect on a CPU: "
            "--kv-cache-memory-bytes sets the size of the cache."
        )
    if args.swap_space:
        lines.append("--swap-space has no effect: the cache is never swapped.")
    if args.uvicorn_log_level in ("debug", "trace"):
        lines.append("--uvicorn-log-level acts as info: lower levels would log what users send.")
    if args.allow_credentials and not args.allowed_origins:
        lines.append("--allow-credentials has no effect without --allowed-origins.")
    if args.peer_key_file and not args.peers:
        lines.append("--peer-key-file has no effect without --peers.")
    if args.ssl_ca_certs and not (args.ssl_cert_reqs or args.peers):
        lines.append("--ssl-ca-certs has no effect without --ssl-cert-reqs 1 or 2.")
    if not (args.api_key or args.api_key_file) and os.environ.get("VLLM_API_KEY") == "":
        lines.append("VLLM_API_KEY is empty, so no key is asked for.")
    return lines


def api_keys(args: argparse.Namespace) -> list[Key]:
    inherited = os.environ.get("VLLM_API_KEY")
    keys = [key.strip() for key in args.api_key or ([inherited] if inherited else [])]
    if not all(map(is_sendable, keys)):
        raise StartupError(
            "An API key is blank or is not printable ASCII. Check --api-key and VLLM_API_KEY."
        )
    # The file's come first, so that a key that stands in both has its name and its limits.
    return (read_keys(args.api_key_file) if args.api_key_file else []) + numbered_keys(keys)


def allowed_origins(args: argparse.Namespace) -> list[str]:
    origins = joined(args.allowed_origins)
    for origin in origins:
        if origin != "*" and not _is_origin(origin):
            raise StartupError(
                f"--allowed-origins: {origin!r} is not an origin, such as https://example.com."
            )
    if args.allow_credentials and "*" in origins:
        raise StartupError("--allow-credentials needs --allowed-origins to name the sites, not *.")
    return origins


def _is_origin(text: str) -> bool:
    try:
        parts = urlsplit(text)
    except ValueError:
        return False
    return bool(parts.scheme and parts.netloc) and parts.path in ("", "/") and "*" not in text
