"""Our parsers, each as a function of bytes that raises if it meets a fault.

Any input may be refused, but only with one of our own errors, and never by repeating SECRET.
"""

import argparse
import asyncio
import json
import queue
from contextlib import contextmanager, suppress
from functools import cached_property

from ringserve.cli import serve, values
from ringserve.cli.config_file import read_settings
from ringserve.cli.key_file import read_keys
from ringserve.cli.lines import LineDecoder
from ringserve.cli.parser import FlagParser
from ringserve.cli.watch import duration
from ringserve.config import EngineConfig
from ringserve.errors import EngineError, RingserveError
from ringserve.frontend.engine import Engine
from ringserve.frontend.streams.stream import StreamProcessor
from ringserve.models.config import read_model_config
from ringserve.planner.money import parse_amount
from ringserve.planner.trace import read_trace
from ringserve.privacy.audit_chain import check_chain
from ringserve.protocol import wire
from ringserve.protocol.frames import BadFrame, CloseFrame, OpenFrame
from ringserve.protocol.parsing import error_reply, parse
from ringserve.request import StructuredOutputsParams
from ringserve.server.http.access import Access, bearer_key
from ringserve.server.http.body import parse_body
from ringserve.server.metrics import Metrics
from ringserve.server.openai.chat import ChatJob
from ringserve.server.openai.completions import CompletionJob
from ringserve.server.openai.params import Caller
from ringserve.server.openai.response import json_bytes
from ringserve.server.openai.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ringserve.server.openai.tokenization import detokenize, tokenize
from ringserve.server.service import Service
from ringserve.text.events import ToolCall
from ringserve.text.formats import CALL_FORMATS, THINK
from ringserve.text.grammar import GrammarCompiler
from ringserve.text.reply_parser import ReplyParser, ReplySyntax
from ringserve.text.stop_strings import StopScanner

SECRET = "xyzzy"
_RUN_SECONDS = 0.01  # that an accepted input gets of the engine


@contextmanager
def refusals(*kinds, private=True):
    try:
        yield
    except EngineError as error:
        assert "No token could be chosen" in str(error)
    except (RingserveError, *kinds) as error:
        assert not private or SECRET.encode() not in str(error).encode()


class Targets:
    def __init__(self, model, scratch):
        self._model = model
        self._scratch = scratch

    @cached_property
    def _service(self):
        parser = FlagParser()
        serve.add_arguments(parser)
        config = EngineConfig(
            model=str(self._model),
            threads=1,
            max_model_len=1024,
            kv_cache_memory_bytes=8 << 20,
            reasoning_parser="qwen3",
            use_tqdm_on_load=False,
        )
        return Service(Engine(config), serve.server_settings(parser.parse_flags([])), Metrics("m"))

    def close(self):
        if "_service" in vars(self):
            self._service.close()
            self._service.engine.close()

    def completion(self, data):
        self._request(data, CompletionBody, CompletionJob)

    def chat(self, data):
        self._request(data, ChatBody, ChatJob)

    def tokens(self, data):
        for schema, work in ((TokenizeBody, tokenize), (DetokenizeBody, detokenize)):
            with refusals():
                json_bytes(work(self._service, parse_body(bytearray(data), schema)))

    def frames(self, data):
        """An open and the commands after it, as a JSON list; or else one frame."""
        texts = [data.decode(errors="replace")]
        with suppress(ValueError, TypeError, RecursionError):
            texts = [json.dumps(frame) for frame in json.loads(data)[:8]] or texts
        first, *rest = (parse(text)[0] for text in texts)
        engine, replies = self._service.engine, queue.SimpleQueue()
        if isinstance(first, BadFrame):
            replies.put(error_reply(first.error, first.id))
        elif isinstance(first, OpenFrame):
            with refusals():
                stream = StreamProcessor(engine, first, replies.put)
                for frame in rest:
                    stream.submit(frame)
                stream.submit(CloseFrame(type="close"))
                with suppress(queue.Empty):
                    for _ in range(100):
                        self._check_reply(replies.get(timeout=_RUN_SECONDS))
                stream.erase().result()
        while not replies.empty():
            self._check_reply(replies.get())
        assert engine.healthy

    def grammar(self, data):
        text = data.decode(errors="replace")
        for kind in ("grammar", "regex", "json"):
            with refusals():
                self._compiler.compile(StructuredOutputsParams(**{kind: text})).mask()

    def markers(self, data):
        tokenizer, text = self._service.engine.tokenizer, data.decode(errors="replace")
        ids = tokenizer.encode(text)
        assert not tokenizer.special_ids.intersection(ids)
        assert tokenizer.decode(ids) == text

    def replies(self, data):
        text = data.decode(errors="replace")
        for calls in set(CALL_FORMATS.values()):
            assert _read_reply(calls, [text]) == _read_reply(calls, text)

    def stop_strings(self, data):
        *stops, text = data.decode(errors="replace").split("|", 4)
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        _, end = min((pair for pair in ends if pair[0] > pair[1]), default=(0, len(text)))
        scanner = StopScanner(stops)
        assert "".join(map(scanner.push, text)) + scanner.flush() == text[:end]

    def lines(self, data):
        whole, split = LineDecoder(), LineDecoder()
        pieces = [line for byte in data for line in split.push(bytes([byte]))]
        assert pieces + split.push(b"", final=True) == whole.push(data, final=True)

    def headers(self, data):
        host, _, other = data.decode("latin-1").partition("\n")
        access = Access(allowed_origins=["https://a.example"], allowed_hosts=["b.example"])
        access.allows_host(host)
        if access.allows_origin(other, host):
            assert other.lower() == "https://a.example" or other.lower().endswith(host.lower())
        assert (bearer_key(other) or "") in other

    def flags(self, data):
        kinds = [values.count(0), values.number(0), values.json_object, values.words]
        for read in (*kinds, duration, parse_amount):
            with refusals(argparse.ArgumentTypeError, private=False):
                read(data.decode(errors="replace"))

    def yaml(self, data):
        for read in (read_settings, read_keys):
            with refusals(private=False):
                read(self._file("settings.yaml", data))

    def trace(self, data):
        with refusals(private=False):
            arrivals = read_trace(self._file("trace.csv", data)).arrivals
            json.dumps([arrival.time for arrival in arrivals], allow_nan=False)

    def audit(self, data):
        with refusals():
            check_chain([self._file("audit.jsonl", data)])

    def model_config(self, data):
        with refusals(private=False):
            read_model_config(self._file("config.json", data).parent)

    @cached_property
    def _compiler(self):
        engine = self._service.engine
        return GrammarCompiler(engine.tokenizer, engine.vocab_size, [2])

    def _file(self, name, data):
        (self._scratch / name).write_bytes(data)
        return self._scratch / name

    def _request(self, data, schema, start):
        async def run(job):
            with suppress(TimeoutError):
                json_bytes(await asyncio.wait_for(job.whole(), _RUN_SECONDS))

        with refusals():
            job = start(self._service, parse_body(bytearray(data), schema), Caller("", "id"))
            try:
                asyncio.run(run(job))
            finally:
                job.cancel()
        assert self._service.engine.healthy

    @staticmethod
    def _check_reply(reply):
        wire.encode(reply).encode()
        message = reply.get("message", "")
        assert SECRET not in message and "internal error" not in message, message


def _read_reply(calls, pieces):
    """Each character with its kind, and each call without its random id."""
    parser = ReplyParser(ReplySyntax(calls=calls, tools={"f": {}}, reasoning=[THINK]))
    events = [event for piece in pieces for event in parser.push(piece)] + parser.flush()
    return [
        (type(event), part)
        for event in events
        for part in ([json.loads(event.arguments)] if isinstance(event, ToolCall) else event.text)
    ]
