"""The alerts, the dashboard and the autoscaler's rules, against a real Prometheus and server."""

import json
import math
import re
import subprocess

import httpx
import pytest
import yaml

from ringserve.client import connect
from tests.support.balancers import free_port
from tests.support.programs import debian_program
from tests.support.server import serve, wait_until
from tests.support.wheels import ROOT, run

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
ADAPTER_RULES = yaml.safe_load(ALERTS.with_name("adapter.yaml").read_text())["rules"]
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def queries():
    """Alerts lose their thresholds, which hide the data of a healthy server."""
    yield from (re.sub(r" (==|>) [\d.]+", "", rule["expr"]) for rule in RULES)
    for query in PANEL_QUERIES:
        yield query.replace("$__rate_interval", "5m").replace("$instance", ".*")
    yield re.fullmatch(r"label_values\((.*), \w+\)", DASHBOARD["templating"]["list"][1]["query"])[1]
    for rule in ADAPTER_RULES:
        yield rule["seriesQuery"]
        query = rule["metricsQuery"].replace("<<.Series>>", rule["seriesQuery"].partition("{")[0])
        query = query.replace("<<.LabelMatchers>>", 'namespace="ns",pod=~"a|b"')
        yield query.replace("<<.GroupBy>>", "pod")


def test_every_query_names_a_metric_of_the_server(server):
    named = {name for query in queries() for name in re.findall(r"([\w:]+)\{", query)}
    assert len(named) > 15 and named - server.metrics().keys() == {"up"}


@pytest.fixture
def scraped(tiny_model, tmp_path):
    """A server, and a client of the Prometheus that scrapes it."""
    address = f"127.0.0.1:{free_port()}"
    with serve("--threads", 1, "--api-key", "key", model=tiny_model) as server:
        labels = {"namespace": "ns", "pod": "a"}  # as the Prometheus Operator adds them
        targets = [{"targets": [server.url.removeprefix("http://")], "labels": labels}]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "ringserve", "static_configs": targets}],
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        flags = ["--config.file=config.yaml", f"--web.listen-address={address}"]
        with (
            subprocess.Popen(
                [debian_program("prometheus", "prometheus"), *flags], cwd=tmp_path
            ) as process,
            httpx.Client(base_url=f"http://{address}/api/v1", timeout=120) as prometheus,
        ):
            try:
                yield server, prometheus
            finally:
                process.kill()


@pytest.mark.slow
def test_every_query_returns_data(scraped):
    server, prometheus = scraped

    def values(query):
        try:
            reply = prometheus.get("/query", params={"query": query})
        except httpx.ConnectError:
            return []
        results = [] if reply.status_code == 503 else reply.json()["data"]["result"]
        return [value for each in results if math.isfinite(value := float(each["value"][1]))]

    wait_until(lambda: values('up{job="ringserve"}') == [1])
    body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
    key = {"Authorization": "Bearer key"}
    httpx.post(f"{server.url}/v1/completions", json=body, headers=key, timeout=120)
    with connect(server.url, api_key="key", format="raw", window=8) as stream:
        stream.append("one two three four " * 9)
        wait_until(lambda: any(values("rate(ringserve:evicted_tokens_total[5m])")))
    assert [query for query in queries() if not values(query)] == []

    def rules():
        return prometheus.get("/rules").json()["data"]["groups"][0]["rules"]

    wait_until(lambda: all(rule["health"] == "ok" for rule in rules()))
    assert len(rules()) == len(RULES) and not any(rule["state"] == "firing" for rule in rules())


def histogram(name, low, high):
    """Every observation falls between two bounds."""
    counts = {low: "0x30", high: "0+9x30", "+Inf": "0+9x30"}
    return {f'vllm:{name}_bucket{{le="{bound}",': values for bound, values in counts.items()}


def stream_of_work(tokens):
    return {
        "vllm:num_requests_running{": "1x30",
        "vllm:prompt_tokens_total{": "5x30",
        "vllm:generation_tokens_total{": tokens,
    }


# For each alert: half an hour of samples, one a minute, that must raise it, and that must not.
CASES = {
    "Down": ({"up{": "0x30"}, {"up{": "1x28 0 0"}),
    "Stalled": (stream_of_work("7x30"), stream_of_work("7+1x30")),
    "AuditLogFailing": (
        {"ringserve:audit_log_failing{": "0x29 1"},
        {"ringserve:audit_log_failing{": "0x30"},
    ),
    "Restarting": (
        {"process_start_time_seconds{": "1x9 2x9 3x5 4x5"},
        {"process_start_time_seconds{": "1x15 2x15"},
    ),
    "Queueing": (
        {"vllm:num_requests_waiting{": "3x30"},
        {"vllm:num_requests_waiting{": "3x24 0 3x5"},
    ),
    "CacheFull": (
        {"vllm:kv_cache_usage_perc{": "0.95x30"},
        {"vllm:kv_cache_usage_perc{": "0.8x30"},
    ),
    "StreamsNearlyFull": (
        {"ringserve:streams_open{": "19x30", "ringserve:streams_capacity{": "20x30"},
        {"ringserve:streams_open{": "15x30", "ringserve:streams_capacity{": "20x30"},
    ),
    "Refusing": (
        {'ringserve:refused_total{reason="kv_cache",': "0+1x30"},
        {'ringserve:refused_total{reason="draining",': "0+1x30"},
    ),
    "FeedsBehind": (
        {"ringserve:stream_queued_tokens{": "0+1000x30"},
        {"ringserve:stream_queued_tokens{": "50000x24 0 50000x5"},
    ),
    "Preempting": (
        {"vllm:num_preemptions_total{": "0+20x30"},
        {"vllm:num_preemptions_total{": "0+1x30"},
    ),
    "SlowFirstToken": (
        histogram("time_to_first_token_seconds", 7.5, 10),
        histogram("time_to_first_token_seconds", 0.5, 1),
    ),
    "SlowTokens": (
        histogram("inter_token_latency_seconds", 0.75, 1),
        histogram("inter_token_latency_seconds", 0.01, 0.025),
    ),
}


@pytest.mark.slow
def test_each_alert_fires_when_it_should(tmp_path):
    assert [rule["alert"] for rule in RULES] == [f"Ringserve{name}" for name in CASES]
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": start + 'job="ringserve",instance="a"}', "values": values}
                for start, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": f'{{alertname="Ringserve{name}"}}', "value": 1}]
                    * (series is bad),
                }
            ],
        }
        for name, (bad, good) in CASES.items()
        for series in (bad, good)
    ]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool = debian_program("promtool", "prometheus")
    assert f"{len(RULES)} rules found" in run(promtool, "check", "rules", ALERTS)
    assert "SUCCESS" in run(promtool, "test", "rules", tmp_path / "tests.yaml")
