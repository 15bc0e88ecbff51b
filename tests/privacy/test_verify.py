"""`ringserve verify`: it passes a sound server, and it finds what a faulty one keeps."""

import ctypes
import json
import socket
import subprocess
import sys

import pytest

from ringserve.cli.main import main
from ringserve.privacy.verify import examination, memory, paths
from ringserve.privacy.verify.examination import Examination, Traits
from ringserve.privacy.verify.probe import Secret
from ringserve.privacy.verify.subject import Setup, Subject
from tests.server.api import COMPLETIONS
from tests.support.checkpoints import SMOL
from tests.support.server import environment, patched

SMALL = ["--threads", "2", "--kv-cache-memory-bytes", "32M"]
VERIFY = [sys.executable, "-m", "ringserve", "verify"]


@pytest.fixture(autouse=True)
def _right_to_read():
    try:
        memory.check_right_to_read()
    except memory.UnreadableMemoryError:
        pytest.skip("needs Linux, and root or CAP_SYS_PTRACE")


@pytest.fixture
def tls(certificates):
    return ["--ssl-certfile", certificates / "node.crt", "--ssl-keyfile", certificates / "node.key"]


def verify(*flags):
    command = [*VERIFY, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    return result.stdout


def test_no_copy_is_left_and_the_control_finds_some(tiny_model):
    report = json.loads(verify(tiny_model, *SMALL, "--json"))
    details = [(each["check"], each["detail"]) for each in report["findings"]]
    for path in paths.PATHS:  # without TLS, and with it
        assert [detail[:9] for check, detail in details if check == path] == ["0 copies "] * 2
    assert dict(details)["cache, activations and logits"].startswith("0 left of")
    assert int(dict(details)["copies of text"].split()[0]) > 0
    assert int(dict(details)["copies of token ids"].split()[0]) > 0


def test_two_ranks(tiny_model, tls):
    report = verify(tiny_model, *SMALL, *tls, "--tensor-parallel-size", 2)
    assert "0 of 4 processes" in report and "0 left of" in report and "\nPASSED" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--backend torch",
        "--pipeline-parallel-size 2",
        "--enable-prefix-caching --enable-response-store",
        "--enable-prefix-caching --max-num-seqs 1 --ssl-cert-reqs 2 --ssl-ca-certs /replaced",
        "--quantization int8 --kv-cache-dtype int8 -sc.method ngram -sc.num_speculative_tokens 4",
    ],
)
def test_other_flags(tiny_model, tls, flags):
    assert "0 left of" in verify(tiny_model, *SMALL, *tls, *flags.split())


CARELESS_DRAFT = """
from ringserve.core.draft_model.caches import DraftCaches
DraftCaches.release_ended = lambda self: None
"""


@pytest.mark.slow
def test_a_draft_model_is_covered(tiny_model, tls, tmp_path, monkeypatch, capsys):
    flags = [tiny_model, *SMALL, *tls, "--spec-model", tiny_model, "--spec-tokens", 4]
    assert "0 left of" in verify(*flags)
    monkeypatch.setattr(paths, "PATHS", {"a path": paths.completion})
    monkeypatch.setenv("PYTHONPATH", patched(tmp_path, CARELESS_DRAFT)["PYTHONPATH"])
    capsys.readouterr()
    assert main(["verify", *map(str, flags), "--json"]) == 1
    findings = json.loads(capsys.readouterr().out)["findings"]
    failed = [each["check"] for each in findings if each["result"] == "FAIL"]
    assert "cache, activations and logits" in failed


@pytest.mark.slow
def test_a_real_model(tls):
    assert "0 left of" in verify(SMOL, "--quantization", "int8", *tls)


CARELESS = """
import socket, tempfile
from ringserve.backends.cpu.backend import CpuBackend
from ringserve.text.tokenizer import Tokenizer
CpuBackend.zero_blocks = lambda self, blocks: None
kept, encode = [socket.create_connection({address})], Tokenizer.encode
def careless(self, text, **options):
    kept.append((text, encode(self, text, **options)))
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write(text)
    return kept[-1][1]
Tokenizer.encode = careless
"""


def test_a_careless_server_fails_each_check_that_it_should(
    tiny_model, tls, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(paths, "PATHS", {"first": paths.token_ids, "a path": paths.tokenizer})
    monkeypatch.setattr(examination, "_WAITS", [0.5])
    with socket.create_server(("127.0.0.1", 0)) as collector:
        source = CARELESS.format(address=collector.getsockname())
        monkeypatch.setenv("PYTHONPATH", patched(tmp_path, source)["PYTHONPATH"])
        assert main(["verify", *map(str, [tiny_model, *SMALL, *tls, "--json"])]) == 1
    findings = json.loads(capsys.readouterr().out)["findings"]
    failed = {each["check"]: each["detail"] for each in findings if each["result"] == "FAIL"}
    assert "of text" in failed["a path"] and "of token ids" in failed["a path"]
    assert failed.keys() >= {
        "cache, activations and logits",
        "outbound connections",
        "writes",
        "log, audit log and temporary folder",
    }


FAULTY = """
from ringserve.core.sampling import Sampler
from ringserve.text.tokenizer import Tokenizer
encode = Tokenizer.encode
def faulty_encode(self, text, **options):
    if text.endswith("!"):
        raise KeyError(text)
    return encode(self, text, **options)
def faulty_accept(self, id, token):
    raise KeyError(vars(self))
Tokenizer.encode, Sampler.accept = faulty_encode, faulty_accept
"""


def test_failed_requests_and_expired_prefixes_leave_nothing(tiny_model, tmp_path, monkeypatch):
    """No client can make a sound server fail, so `verify` itself cannot take these paths."""

    def failing(probe, secret):
        for prompt in (secret.text, f"{secret.text}!"):
            probe.post(COMPLETIONS, {"prompt": prompt, "stop": secret.word}, 500)
        stream = probe.socket()
        stream.open(system=secret.text)
        stream.call("ask", "error", text=secret.text, stop=secret.word)
        stream.call("close", "closed")

    def cached(probe, secret):
        body = {"prompt": secret.text, "user": secret.word, "cache_salt": secret.word}
        probe.post(COMPLETIONS, body | {"echo": True, "logprobs": 0, "max_tokens": 0})

    def deep_grammar(probe, secret):
        """Its thread takes megabytes of stack, and ends with the ids in its registers."""
        rules = [f"r{depth}: r{depth + 1}" for depth in range(700)]
        rules += [f'r{depth}: "{secret.word}" r{depth + 1}' for depth in range(700, 720)]
        grammar = "\n".join(["start: r0", *rules, 'r720: "."'])
        probe.post(COMPLETIONS, {"prompt": "A", "guided_grammar": grammar}, 500)

    monkeypatch.setattr(paths, "PATHS", {"a": deep_grammar, "b": failing, "c": cached})
    flags = [tiny_model, *SMALL, "--enable-prefix-caching", "--prefix-cache-ttl", "0.5"]
    env = environment(**patched(tmp_path, FAULTY))
    with Subject(Setup(flags, None), tmp_path / "server", env).running() as subject:
        checks = Examination(subject, Traits(False, True), "")
        findings = list(checks.path_findings(""))
    assert [finding.result for finding in findings] == ["pass"] * 3, findings
    assert "KeyError" in subject.log() and checks.secrets[0].word not in subject.log()


def test_a_copy_is_counted_once_wherever_it_lies():
    secret = Secret("abcdefghijklmnopqrstuvwx"[::-1], [9, 70_001, 70_002, 70_003, 70_004, 9])
    # The child makes the word itself, or its command line would hold another copy.
    source = f"""
import mmap, sys
pool = mmap.mmap(-1, 9 << 20, mmap.MAP_PRIVATE)
pool.write(bytes(len(pool)))
for start in (0, {memory._PIECE_BYTES} - 12, len(pool) - 24):
    for offset in range(24):
        pool[start + offset] = ord("x") - offset
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as child:
        child.stdout.readline()
        scan = memory.scan([child.pid], secret.patterns(), memory.Scan())
    assert +scan.copies == {"text": 3} and scan.size > 9 << 20


def test_it_refuses_ranks_that_it_cannot_reach(capsys):
    assert main(["verify", "--distributed-executor-backend", "ray"]) == 1
    assert "cannot be checked" in capsys.readouterr().err


def test_it_fails_without_the_right_to_read_memory(tiny_model):
    def give_up_the_right():
        pr_capbset_drop, cap_sys_ptrace = 24, 19
        ctypes.CDLL(None).prctl(pr_capbset_drop, cap_sys_ptrace, 0, 0, 0)

    result = subprocess.run(
        [*VERIFY, tiny_model], capture_output=True, text=True, preexec_fn=give_up_the_right
    )
    assert (result.returncode, result.stdout) == (1, "") and "CAP_SYS_PTRACE" in result.stderr
