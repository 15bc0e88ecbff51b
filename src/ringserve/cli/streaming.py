"""What `chat` and `watch` share: their flags, and a stream in process or on a server."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import fields, replace
from typing import Unpack

from ringserve.cli.flags import add_engine_flags, engine_config
from ringserve.cli.lines import encoding_name
from ringserve.cli.values import count, number
from ringserve.client import GenerateOptions, OpenOptions, Rebuilt, Stream, connect
from ringserve.config import EngineConfig
from ringserve.errors import StartupError

# The engine's flags that a server takes too.
_STREAM_FLAGS = ("window", "attention_sinks", "recall", "seed")


def add_stream_flags(
    parser: argparse.ArgumentParser, *, max_tokens: int, temperature: float | None
) -> None:
    parser.add_argument("--url", help="use the server at this address, and load no model")
    parser.add_argument("--api-key", metavar="KEY", help="for --url (default: $VLLM_API_KEY)")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt, which is never evicted")
    parser.add_argument(
        "--max-tokens",
        type=count(1),
        default=max_tokens,
        metavar="N",
        help="the longest answer (default: %(default)s)",
    )
    own = "the model's" if temperature is None else temperature
    parser.add_argument(
        "--temperature", type=number(0, 100), default=temperature, help=f"(default: {own})"
    )
    parser.add_argument(
        "--encoding",
        type=encoding_name,
        metavar="NAME",
        help="of piped input (default: UTF-8, UTF-16 or UTF-32, as its first bytes show)",
    )
    add_engine_flags(parser)
    parser.set_defaults(attention_sinks=None, recall=None)  # so that a server's own defaults hold


def check_input(args: argparse.Namespace) -> None:
    """Before the model loads."""
    if sys.stdin is None:
        raise StartupError("Standard input is closed. Pipe text into the command.")
    if os.path.isfile(model := engine_config(args).model):
        raise StartupError(f"{model} is a file, not a model's folder. To read it, use < {model}.")


def sampling(args: argparse.Namespace) -> GenerateOptions:
    # In process, --seed goes to the engine, which derives a seed for each answer.
    seed = args.seed if args.url else None
    return {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": seed}


@contextmanager
def open_stream(
    args: argparse.Namespace, notice: Callable[[str], None], **more: Unpack[OpenOptions]
) -> Iterator[Stream]:
    options: OpenOptions = {
        "system": args.system,
        "window": args.window,
        "attention_sinks": args.attention_sinks,
        "recall": args.recall,
        **more,
    }
    config = replace(engine_config(args), attention_sinks=EngineConfig.attention_sinks, recall=0)
    if args.url is not None:
        _refuse_engine_flags(config)

        def rebuilt(event: Rebuilt) -> None:
            notice(f"The server restarted; about {event.tokens:,} tokens were sent again.")

        key = args.api_key or os.environ.get("VLLM_API_KEY")
        with connect(args.url, api_key=key, rebuild=True, on_rebuild=rebuilt, **options) as stream:
            yield stream
        return
    if args.api_key is not None:
        raise StartupError("--api-key is for a server. Add --url, or remove it.")

    # Imported here, so that the client of a server starts at once.
    from ringserve.frontend.engine import Engine
    from ringserve.frontend.sessions import local

    with closing(Engine(config)) as engine, local.open_stream(engine, **options) as stream:
        yield stream


def _refuse_engine_flags(config: EngineConfig) -> None:
    for field in fields(config):
        if field.name not in _STREAM_FLAGS and getattr(config, field.name) != field.default:
            flag = "--" + field.name.replace("_", "-")
            raise StartupError(f"{flag} has no effect with --url. Give it to the server instead.")
