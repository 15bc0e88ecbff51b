"""Record the installed ringserve as a release: `python -m tests.compat.record`."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from ringserve import LLM, SamplingParams, __version__
from tests.compat import commands, python_api, wire
from tests.support.checkpoints import tiny_checkpoint

RELEASES = Path(__file__).with_name("releases")
CONFIG = """\
# Both spellings of a name, a suffix, a list, a switch and a JSON flag.
model: model
served_model_name: [tiny, small]
port: 0
threads: 1
kv-cache-memory-bytes: 16M
max-model-len: 1K
window: 512
enable-prefix-caching: yes
tool-call-parser: hermes
override-generation-config: {temperature: 0.5}
api-key: [flag-secret]
api-key-file: keys.yaml
audit-log: audit.jsonl
shutdown-timeout: 0
"""
KEYS = """\
branch-app: branch-secret
risk-desk:
  key: [old-secret, new-secret]
  max-streams: 0
  max_concurrent_requests: 8
hashed:
  sha256: {digest}
"""
SERVER_FACTS = {"http": wire.http_facts, "streams": wire.stream_facts, "metrics": wire.metric_facts}


def prompt_logprobs(model):
    """Every weight and scale of a checkpoint bears on these."""
    with LLM(model, dtype="float32", threads=1, kv_cache_memory_bytes=16 << 20) as llm:
        [output] = llm.generate(commands.TEXT, SamplingParams(max_tokens=0, prompt_logprobs=0))
    scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [round(scores[token_id].logprob, 4) for token_id, scores in scored]


def store_files(stored, scratch):
    source = tiny_checkpoint(
        scratch / "source", hidden_size=32, intermediate_size=32, tie_word_embeddings=True
    )
    commands.ringserve("quantize", source, stored / "model")
    # As Windows editors save them.
    (stored / "config.yaml").write_text(CONFIG, encoding="utf-16", newline="\r\n")
    keys = KEYS.format(digest=hashlib.sha256(b"hashed-secret").hexdigest())
    (stored / "keys.yaml").write_text(keys, encoding="utf-8-sig", newline="\r\n")


def record(release, scratch):
    stored = release / "stored"
    stored.mkdir(parents=True)  # fails for a release that is already recorded
    store_files(stored, scratch)
    model = stored / "model"
    (release / "logprobs.json").write_text(json.dumps(prompt_logprobs(model)) + "\n")
    with wire.serving(release, scratch / "served") as server:
        surface = {name: observe(server) for name, observe in SERVER_FACTS.items()}
    for path in (scratch / "served").glob("audit.jsonl*"):
        shutil.copy(path, stored)
    surface |= {
        "audit": wire.audit_facts((stored / "audit.jsonl").read_text().splitlines()),
        "python": python_api.python_facts() | python_api.object_facts(model),
        "flags": commands.flag_facts(),
        "outputs": commands.output_facts(model),
        "verify": commands.verify_facts(model),
    }
    for name, facts in surface.items():
        (release / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(RELEASES / __version__, Path(folder))
