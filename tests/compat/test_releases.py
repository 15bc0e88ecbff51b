"""What a release offered still works, and what it stored still opens. See CONTRIBUTING.md."""

import json
from types import SimpleNamespace

import httpx
import pytest

from ringserve.client import StreamError, connect
from tests.compat import commands, python_api, wire
from tests.compat.facts import breaks, json_facts
from tests.compat.record import RELEASES, SERVER_FACTS, prompt_logprobs


@pytest.fixture(scope="module", params=sorted(RELEASES.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def served(release, tmp_path_factory):
    """What one server showed while it ran on the release's files."""
    folder = tmp_path_factory.mktemp("served")
    with wire.serving(release, folder) as server:
        facts = {name: observe(server) for name, observe in SERVER_FACTS.items()}
        keys = ("flag-secret", "old-secret", "new-secret", "hashed-secret", "other")
        models = {
            key: httpx.get(f"{server.url}/v1/models", headers={"Authorization": f"Bearer {key}"})
            for key in keys
        }
        with pytest.raises(StreamError) as refusal:
            connect(server.url, api_key="new-secret")
    return SimpleNamespace(
        facts=facts, models=models, refusal=refusal.value, audit_log=folder / "audit.jsonl"
    )


def check(release, name, facts):
    found = breaks(set((release / f"{name}.txt").read_text().splitlines()), facts)
    assert not found, "\n".join(found)


def test_python_names_and_signatures(release):
    facts = python_api.python_facts() | python_api.object_facts(release / "stored/model")
    check(release, "python", facts)


def test_flags(release):
    check(release, "flags", commands.flag_facts())


def test_json_outputs(release):
    check(release, "outputs", commands.output_facts(release / "stored/model"))


@pytest.mark.slow
def test_the_report_of_verify(release):
    check(release, "verify", commands.verify_facts(release / "stored/model"))


@pytest.mark.parametrize("name", SERVER_FACTS)
def test_the_servers_surface(release, served, name):
    check(release, name, served.facts[name])


def test_the_config_file_and_the_key_file_mean_the_same(served):
    assert [reply.status_code for reply in served.models.values()] == [200, 200, 200, 200, 401]
    models = served.models["flag-secret"].json()["data"]
    assert [(each["id"], each["max_model_len"]) for each in models] == [
        ("tiny", 1024),
        ("small", 1024),
    ]
    assert served.refusal.code == "overloaded"  # that key has `max-streams: 0`


def test_the_audit_log_is_continued_and_its_chain_holds(release, served):
    old = (release / "stored/audit.jsonl").read_text().splitlines()
    lines = served.audit_log.read_text().splitlines()
    assert lines[: len(old)] == old
    report = commands.ringserve("audit", served.audit_log, "--expect", json.loads(old[-1])["hash"])
    assert f"Records 1 to {len(lines)} are intact" in report
    check(release, "audit", wire.audit_facts(lines[len(old) :]))


def test_the_fp8_checkpoint_gives_the_same_scores(release):
    expected = json.loads((release / "logprobs.json").read_text())
    assert prompt_logprobs(release / "stored/model") == pytest.approx(expected, abs=0.02)


def test_a_surface_may_grow_but_not_shrink_or_demand_more():
    old = json_facts("reply", {"id": 1, "cost": None, "type": "done"}) | {"f", "f requires a"}
    grown = json_facts("reply", {"id": 2, "cost": 5, "type": "done", "more": []})
    assert breaks(old, grown | {"f", "g", "g requires a"}) == []
    changed = json_facts("reply", {"id": "1", "type": "end"})
    assert breaks(old, changed | {"f", "f requires b"}) == [
        "lost: reply .cost: null",
        "lost: reply .id: number",
        "lost: reply .type = done",
        "new: f requires b",
    ]
