"""The command line and the config file."""

import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from ringserve import __version__
from ringserve.cli import serve
from ringserve.cli.flags import engine_config
from ringserve.cli.parser import FlagParser
from ringserve.cli.server_flags import allowed_origins, notices
from ringserve.config import EngineConfig

CONFIG = """\
# Überall gleich
model: my/model
max-model-len: 8K
max_num_seqs: 7
revision: 0123
enable-prefix-caching: true
use-tqdm-on-load: no
enable-lora: false
api-key: [one, two]
served-model-name: solo
override-generation-config:
  temperature: 0.5
"""


def serve_parser():
    parser = FlagParser(prog="ringserve serve")
    serve.add_arguments(parser)
    return parser


def parse(line):
    return serve_parser().parse_flags(line.split())


@pytest.fixture
def refusal(capsys):
    def refuse(line):
        with pytest.raises(SystemExit, match="2"):
            parse(line)
        [message] = capsys.readouterr().err.splitlines()
        return message

    return refuse


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "c.yaml"


def test_defaults():
    args = parse("")
    assert engine_config(args) == EngineConfig()
    assert (args.host, args.port, notices(args)) == ("127.0.0.1", 8000, [])


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("my/model_a", "model", "my/model_a"),
        ("--port 1 my/model --threads 2", "model", "my/model"),
        ("--model=my_model", "model", "my_model"),
        ("--max-model-len 8k", "max_model_len", 8000),
        ("--max_model_len=8K", "max_model_len", 8192),
        ("--max-model-len 25.6k", "max_model_len", 25600),
        ("--max-model-len auto", "max_model_len", None),
        ("--max-model-len -1", "max_model_len", None),
        ("--kv-cache-memory 2G", "kv_cache_memory_bytes", 2 << 30),
        ("--enable_prefix_caching", "enable_prefix_caching", True),
        ("--enable-prefix-caching --no_enable_prefix_caching", "enable_prefix_caching", False),
        ("--dtype half", "dtype", "float16"),
        ("-q int8 -tp 1", "quantization", "int8"),
        (
            "--speculative_config.method ngram -sc.num_speculative_tokens=3",
            "speculative_config",
            {"method": "ngram", "num_speculative_tokens": 3},
        ),
        (
            "--spec-model my/draft -sc.quantization fp8 --spec_tokens 3",
            "speculative_config",
            {"model": "my/draft", "quantization": "fp8", "num_speculative_tokens": 3},
        ),
        ("--tool-call-parser llama3_json", "tool_call_parser", "llama3_json"),
    ],
)
def test_vllms_spellings(line, name, value):
    assert getattr(engine_config(parse(line)), name) == value


def test_origins_as_json_or_as_words():
    origins = ["https://a.example", "http://b.example:81"]
    assert allowed_origins(parse('--allowed-origins ["{}","{}"]'.format(*origins))) == origins
    assert allowed_origins(parse("--allowed-origins {} {}".format(*origins))) == origins


@pytest.mark.parametrize(
    "line",
    [
        "--distributed-executor-backend external_launcher",
        "--quantization bitsandbytes",
        "--quantization gguf",
        "--kv-cache-dtype fp8_e5m2",
        "--load-format gguf",
        "--speculative-model small",
        "--enable-lora",
        "--data-parallel-size 2",
        "--runner pooling",
        "--enable-log-requests",
    ],
)
def test_what_is_missing_is_refused_by_name(refusal, line):
    message = refusal(f"my/model {line}")
    assert line.split()[0] in message and "not supported" in message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-modle-len 5", "Did you mean --max-model-len?"),
        ("--enable_lora", "no LoRA"),
        ("--port 70000", "0 to 65535"),
        ("--max-model-len 8.000", "whole number"),
        ("--max-num-seqs 0", "at least 1"),
        ("--stream-idle-timeout nan", "not a number"),
        ("--dtype int3", "choose from"),
        ("one --model two", "not allowed"),
        ("one two", "no flag"),
        ("--config none.yaml", "cannot be read"),
    ],
)
def test_mistakes(refusal, line, words):
    assert words in refusal(line)


def test_idle_flags_say_so_once():
    lines = notices(parse("--swap-space 4 --trust-remote-code --enforce-eager --enforce-eager"))
    assert len(lines) == 3
    assert "never swapped" in str(lines) and "no remote code" in str(lines)


@pytest.mark.parametrize(
    "flags",
    [
        "--async-scheduling",
        "--no-async-scheduling",
        '--compilation-config {"pass_config":{"fuse_allreduce_rms":true}}',
        "--compilation_config.pass_config.fuse_allreduce_rms true",
        "-cc.cudagraph_mode=NONE",
        "-O3",
        "-O 2",
        "--no-enable-chunked-prefill",
        "--language-model-only",
        "--limit-mm-per-prompt.image 0",
        "--tokenizer_mode mistral",
        "--config_format=mistral",
        "--load_format mistral",
        "--enable-expert-parallel",
        "-dp 1",
        "--no-enable-lora",
        "--cudagraph-capture-sizes 1 2 4 --port 8000",
    ],
)
def test_a_flag_for_vllms_internals_is_accepted_with_a_notice(flags):
    args = parse(f"{flags} my/model")
    assert engine_config(args) == EngineConfig(model="my/model")
    [notice] = notices(args)
    assert "has no effect" in notice


def test_idle_flags_in_a_config_file(config):
    config.write_text(
        "kv-cache-dtype: fp8\nasync-scheduling: true\nno-enable-prefix-caching: true\n"
        "enable-chunked-prefill: false\ntokenizer-mode: mistral\n"
        """compilation-config: '{"pass_config": {"enable_noop": true}}'\n"""
    )
    args = parse("--config c.yaml")
    assert engine_config(args) == EngineConfig(kv_cache_dtype="fp8") and len(notices(args)) == 4


def test_a_hugging_face_token_goes_only_into_the_environment(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "before")
    assert parse("--hf-token").hf_token is None and os.environ["HF_TOKEN"] == "before"
    args = parse("--hf-token xyzzy")
    assert os.environ["HF_TOKEN"] == "xyzzy" and "xyzzy" not in str(engine_config(args))


def test_keep_alive_follows_vllms_variable(monkeypatch):
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "650")
    assert (parse("").timeout_keep_alive, parse("--timeout-keep-alive 9").timeout_keep_alive) == (
        650,
        9,
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_file_as_editors_save_it(config, encoding, newline):
    config.write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    args = parse("--config c.yaml")
    assert engine_config(args) == EngineConfig(
        model="my/model",
        max_model_len=8192,
        max_num_seqs=7,
        revision="0123",
        override_generation_config={"temperature": 0.5},
        enable_prefix_caching=True,
        use_tqdm_on_load=False,
    )
    assert (args.api_key, args.served_model_name) == (["one", "two"], ["solo"])
    assert args.override_generation_config == {"temperature": 0.5}


def test_the_command_line_wins_wherever_it_stands(config):
    config.write_text(CONFIG, encoding="utf-8")
    args = parse("other --max-num-seqs 256 --config c.yaml --no-enable-prefix-caching --api-key 3")
    assert (args.model, args.max_num_seqs, args.api_key) == ("other", 256, ["3"])
    assert (args.enable_prefix_caching, args.max_model_len) == (False, 8192)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"max-modle-len: 5", "Did you mean"),
        (b"enable-lora: true", "no LoRA"),
        (b"quantization: gguf", "not supported"),
        (b"max-model-len: lots", "whole number"),
        (b"max-model-len: [1, 2]", "one value"),
        (b"roll-context: maybe", "true or false"),
        (b"data-parallel-size: 2", "not supported"),
        (b"max_num_seqs: 2", "set twice"),
        (b"api-key:", "has no value"),
        (b"api-key: []", "at least one"),
        (b"config: c.yaml", "command line"),
        (b"\tapi-key: xyzzy", "not valid YAML"),
        (b"api-key=xyzzy", "not valid YAML"),
        (b'api-key: "xyzzy', "not valid YAML"),
        (b"api-key: *xyzzy", "not valid YAML"),
        (b"api-key: \x01xyzzy", "control character"),
        (b"api-key: xyzzy\xe9", "UTF-8"),
        ("api-key:\u00a0xyzzy".encode(), "no-break space"),
        ("api-key: \u201cxyzzy\u201d".encode(), "typographic quotes"),
    ],
)
def test_a_mistake_in_a_config_file_names_its_line(config, refusal, text, words):
    config.write_bytes(b"max-num-seqs: 1\r\n\r\n" + text + b"\r\nport: 1\r\n")
    message = refusal("--config c.yaml")
    assert "c.yaml, line 3: " in message and words in message and "xyzzy" not in message


def test_an_empty_config_file_is_refused(config, refusal):
    config.touch()
    assert "is empty" in refusal("--config c.yaml")


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs/server.md").read_text()
    flags = [
        action.option_strings[0] for action in serve_parser()._actions if action.option_strings
    ]
    assert len(flags) > len(fields(EngineConfig))
    assert [flag for flag in flags[1:] if f"`{flag}" not in manual] == []


def test_the_top_level_command():
    def run(*arguments):
        command = [sys.executable, "-m", "ringserve", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("--version").stdout.strip() == __version__
    assert "--max-model-len" in run("serve", "--help").stdout
    assert run().returncode == 2 and "perplexity" in run().stderr
    assert "invalid choice" in run("srve").stderr
