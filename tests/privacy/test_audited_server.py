"""A server with a key file, TLS and an audit log."""

import json
import re
import resource
import shutil
import signal
import ssl
from types import SimpleNamespace

import httpx
import pytest

from ringserve.privacy.audit_chain import check_chain
from tests.server.api import COMPLETIONS, ENDLESS, Api, error_of
from tests.support.server import serve, wait_until
from tests.support.streams import Socket

KEYS = """\
branch: branch-key
small: {key: small-key, max-streams: 1, max-concurrent-requests: 1}
"""


def records(path, **wanted):
    found = map(json.loads, path.read_text().split("\n")[:-1])
    return [record for record in found if wanted.items() <= record.items()]


@pytest.fixture(scope="module")
def bank(tiny_model, certificates, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bank")
    keys, audit = folder / "keys.yaml", folder / "audit.jsonl"

    def install(key_file=KEYS, pair="node"):
        keys.write_text(key_file)
        for suffix in ("crt", "key"):
            shutil.copy(certificates / f"{pair}.{suffix}", folder / f"tls.{suffix}")

    def reload(*files):
        before = len(records(audit, event="reload"))
        install(*files)
        server.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: records(audit, event="reload")[before:])[0]

    def trusting(pair="node"):
        return ssl.create_default_context(cafile=certificates / f"{pair}.crt")

    install()
    flags = [
        *("--api-key-file", keys, "--audit-log", audit, "--kv-cache-memory-bytes", "16M"),
        *("--ssl-certfile", folder / "tls.crt", "--ssl-keyfile", folder / "tls.key"),
    ]
    with serve(*flags, "--threads", 1, model=tiny_model) as server:
        yield SimpleNamespace(
            server=server,
            audit=audit,
            reload=reload,
            keys=keys,
            api=lambda key, pair="node": Api(server.url, key, verify=trusting(pair)),
            socket=lambda key: Socket(server, key, ssl=trusting()),
            record=lambda **wanted: wait_until(lambda: records(audit, **wanted))[-1],
        )
        assert "Traceback" not in server.log()
    assert check_chain([audit]) and records(audit)[-1]["event"] == "stop"


def test_a_request_is_recorded_without_its_content(bank):
    body = {"prompt": "xyzzy", "user": "xyzzy", "max_tokens": 3, "ignore_eos": True}
    with bank.api("branch-key") as api:
        reply = api.post(f"{COMPLETIONS}?xyzzy", json=body, headers={"X-Request-Id": "xyzzy"})
        request_id = reply.headers["x-audit-id"]
        assert records(bank.audit, event="request_begin", request_id=request_id)
        api.request("XYZZY", "/v1/streams/xyzzy")
        api.get("/xyzzy")
        api.get("/health")
    assert bank.record(
        event="request_end",
        request_id=request_id,
        key="branch",
        route=f"POST {COMPLETIONS}",
        status=200,
        outcome="finished",
        prompt_tokens=reply.json()["usage"]["prompt_tokens"],
        completion_tokens=3,
        erasure="wiped",
    )
    assert bank.record(route="OTHER /v1/streams/{stream_id}", status=405)
    assert bank.record(route="GET unknown", outcome="refused")
    text = bank.audit.read_text().lower()
    assert "xyzzy" not in text and "branch-key" not in text and "/health" not in text


def test_a_wrong_key_is_recorded(bank):
    with bank.api("wrong") as api:
        request_id = api.post(COMPLETIONS).headers["x-request-id"]
    assert bank.record(request_id=request_id, key=None, status=401, outcome="refused")


def test_a_stream_is_recorded_from_opening_to_erasure(bank):
    with bank.socket(None) as first, bank.socket("branch-key") as second:
        first.open(api_key="branch-key").call("append", token_ids=[5, 6])
        first.generate(max_tokens=3)
        second.resume(first.id, first.seq)
        with bank.api("branch-key") as api:
            api.delete(f"/v1/streams/{first.id}").raise_for_status()
    assert bank.record(
        stream_id=first.id, outcome="erased", position=5, completion_tokens=3, erasure="wiped"
    )
    events = [record["event"] for record in records(bank.audit, stream_id=first.id, key="branch")]
    assert events == ["stream_open", "stream_resume", "stream_end"]


def test_a_key_is_held_to_its_requests_and_others_are_not(bank):
    with bank.api("small-key") as small, bank.api("branch-key") as branch:
        with small.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as running:
            refusal = small.post(COMPLETIONS, json={"prompt": "a"})
            assert error_of(refusal, 429)["code"] == "key_limit" and refusal.headers["retry-after"]
            assert branch.ok(COMPLETIONS, prompt="a") and small.delete("/v1/streams").is_success
        assert bank.record(request_id=running.headers["x-request-id"], outcome="disconnected")
        assert small.ok(COMPLETIONS, prompt="a")


def test_a_key_is_held_to_its_streams_even_if_they_open_together(bank):
    with bank.socket("small-key") as one, bank.socket("small-key") as other:
        for socket in (one, other):
            socket.send("open", window=16)
        replies = {socket.receive().get("code"): socket for socket in (one, other)}
        assert replies.keys() == {None, "overloaded"}
        assert replies[None].call("close")["type"] == "closed"
        replies["overloaded"].open().call("close")


def test_sighup_replaces_keys_and_certificates_and_keeps_streams(bank):
    with bank.socket("branch-key") as kept, bank.socket("small-key") as revoked:
        kept.open().call("append", token_ids=[5])
        revoked.open()
        assert bank.reload("branch: new-key", "stranger")["removed_keys"] == 1
        try:
            assert len(kept.generate(max_tokens=2)[0]) == 2
            assert revoked.receive()["code"] == "erased"
            with bank.api("new-key", "stranger") as api:
                assert api.get(f"/v1/streams/{kept.id}").status_code == 200
            with bank.api("branch-key", "stranger") as api:
                assert api.get("/v1/models").status_code == 401
            with bank.api("new-key") as api, pytest.raises(httpx.ConnectError):
                api.get("/health")
        finally:
            bank.reload()


def test_a_replaced_key_file_counts_without_a_signal(bank):
    with bank.socket("small-key") as revoked, bank.api("new-key") as api:
        revoked.open()
        bank.keys.with_suffix(".new").write_text("branch: new-key")
        bank.keys.with_suffix(".new").replace(bank.keys)
        try:
            assert revoked.receive()["code"] == "erased"
            assert api.get("/v1/models").status_code == 200
            assert records(bank.audit, event="reload")[-1]["removed_keys"] == 1
        finally:
            bank.reload()


def test_a_bad_file_at_sighup_changes_nothing(bank):
    assert bank.reload("", "stranger")["outcome"] == "failed"
    assert "Nothing was reloaded. --api-key-file" in bank.server.log()
    with bank.api("branch-key") as api, bank.api(None) as keyless:
        assert api.get("/v1/models").status_code == 200
        assert keyless.get("/v1/models").status_code == 401


def test_a_full_disk_refuses_new_work_and_drops_no_stream(bank):
    limits = resource.prlimit(bank.server.pid, resource.RLIMIT_FSIZE)
    with bank.api("branch-key") as api, bank.socket("branch-key") as stream:
        stream.open()
        full = (bank.audit.stat().st_size, limits[1])
        resource.prlimit(bank.server.pid, resource.RLIMIT_FSIZE, full)
        try:
            assert api.refused(COMPLETIONS, 503, prompt="a")["code"] == "audit_unavailable"
            assert [api.get(path).status_code for path in ("/ready", "/health")] == [503, 200]
            assert re.search(r"audit_log_failing{.*} 1", api.get("/metrics").text)
            assert stream.call("append", token_ids=[5])["type"] == "appended"
            assert stream.call("close")["type"] == "closed"
        finally:
            resource.prlimit(bank.server.pid, resource.RLIMIT_FSIZE, limits)
        assert api.get("/ready").status_code == 200
    assert bank.record(stream_id=stream.id, outcome="closed") and bank.record(event="resumed")


def test_the_log_survives_sigkill_and_a_drain_records_every_end(tiny_model, tmp_path):
    audit = tmp_path / "audit.jsonl"
    for ending in (signal.SIGKILL, signal.SIGTERM):
        with (
            serve("--audit-log", audit, "--enable-prefix-caching", model=tiny_model) as server,
            Api(server.url) as api,
            Socket(server) as stream,
            api.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as reply,
        ):
            stream.open()
            server.process.send_signal(ending)
            server.process.wait(60)
        assert records(audit, event="request_begin", request_id=reply.headers["x-request-id"])
    assert check_chain([audit]).last.link.seq == len(records(audit))
    assert records(audit, stream_id=stream.id, outcome="shutdown", erasure="wiped")
    assert records(audit, request_id=reply.headers["x-request-id"], erasure="prefix_cached")
