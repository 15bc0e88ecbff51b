"""The Helm chart, as helm renders it and as Kubernetes' schemas and our own flags read it."""

import json
import subprocess

import pytest
import yaml

from ringserve import __version__
from ringserve.cli import serve
from ringserve.cli.parser import FlagParser
from tests.support.programs import conda_program
from tests.support.tools import outside_tool
from tests.support.wheels import ROOT, run

CHART = ROOT / "deploy/helm/ringserve"
LEAST = {"model": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}}
MOST = {
    "model": {"name": "a: b", "volume": {"hostPath": {"path": "/models"}}, "subPath": "135M"},
    "replicas": 3,
    "args": ["--kv-cache-memory-bytes", 2000000000, "--override-generation-config", '{"top_k": 5}'],
    "keysSecret": "keys",
    "tlsSecret": "tls",
    "peers": {"keySecret": "peers"},
    "autoscaling": {"enabled": True},
    "strictPrivacy": True,
    "audit": {"enabled": True, "storageClassName": "fast"},
    "tmpfs": {"/tmp": "1Gi"},
    "serviceMonitor": {
        "enabled": True,
        "labels": {"release": "a"},
        "tlsConfig": {"serverName": "b"},
    },
}


def helm(command, values):
    """Its output, or its complaint."""
    binary = conda_program("helm", "kubernetes-helm")
    command = [binary, *command.split(), CHART, "--namespace", "ns", "--values", "-"]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    return result.stderr if result.returncode else result.stdout


def rendered(values):
    """The objects by kind. The headless Service's is `Pods`."""
    output = helm("template bank", values)
    assert not output.startswith("Error"), output
    return {
        "Pods" if each["spec"].get("clusterIP") else each["kind"]: each
        for each in yaml.safe_load_all(output)
        if each
    }


def test_the_chart_has_the_version_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.slow
@pytest.mark.parametrize("values", [LEAST, MOST])
def test_it_renders_a_valid_and_locked_down_pod(values, tmp_path):
    assert "0 chart(s) failed" in helm("lint --strict", values)
    objects = rendered(values)
    built_in = [each for kind, each in objects.items() if kind != "ServiceMonitor"]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(built_in))
    validate = outside_tool("kubernetes-validate") / "kubernetes-validate"
    assert run(validate, "--strict", tmp_path / "all.yaml").count("passed") == len(built_in)

    pod = objects["StatefulSet"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["securityContext"]["runAsNonRoot"] and not pod["automountServiceAccountToken"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert container["readinessProbe"]["httpGet"]["path"] == "/ready"
    assert "Egress" in objects["NetworkPolicy"]["spec"]["policyTypes"]
    own_pods = objects["StatefulSet"]["spec"]["selector"]
    assert objects["PodDisruptionBudget"]["spec"] == {"maxUnavailable": 1, "selector": own_pods}
    assert [each["labelSelector"] for each in pod["topologySpreadConstraints"]] == [own_pods] * 2


@pytest.mark.slow
def test_the_server_takes_the_flags_that_it_renders():
    objects = rendered(MOST)
    workload = objects["StatefulSet"]["spec"]
    pod = workload["template"]["spec"]
    [container] = pod["containers"]
    parser = FlagParser()
    serve.add_arguments(parser)
    flags = parser.parse_flags(container["args"])
    assert flags.served_model_name == ["a: b"] and flags.strict_privacy
    assert (flags.kv_cache_memory_bytes, flags.override_generation_config) == (2e9, {"top_k": 5})
    assert pod["terminationGracePeriodSeconds"] > flags.shutdown_delay + flags.shutdown_timeout

    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    claims = [claim["metadata"] for claim in workload["volumeClaimTemplates"]]
    assert mounts.keys() == {volume["name"] for volume in [*pod["volumes"], *claims]}
    paths = flags.model, flags.api_key_file, flags.audit_log, flags.ssl_certfile, flags.ssl_keyfile
    paths += flags.peer_key_file, flags.ssl_ca_certs
    assert all(str(path).startswith(tuple(mounts.values())) for path in paths)

    monitor, headless = objects["ServiceMonitor"]["spec"], objects["Pods"]["metadata"]
    assert monitor["selector"]["matchLabels"].items() <= headless["labels"].items()
    assert headless["labels"][monitor["jobLabel"]] == "ringserve"
    assert headless["name"] == workload["serviceName"]
    assert flags.peers == [[f"https://{headless['name']}.ns.svc:8000"]]
    assert objects["Pods"]["spec"]["publishNotReadyAddresses"]
    assert monitor["endpoints"][0]["scheme"] == "https"


@pytest.mark.slow
def test_without_peers_nothing_leaves_a_pod_and_a_client_keeps_to_one():
    objects = rendered(LEAST | {"networkPolicy": {"from": []}})
    policy = objects["NetworkPolicy"]["spec"]
    assert policy["egress"] == [] and not policy.get("ingress")
    assert objects["Service"]["spec"]["sessionAffinity"] == "ClientIP"


@pytest.mark.slow
def test_peers_reach_only_one_another_and_dns():
    objects = rendered(MOST | {"networkPolicy": {"from": []}})
    policy, ports = objects["NetworkPolicy"]["spec"], [{"port": 8000, "protocol": "TCP"}]
    own_pods = [{"podSelector": policy["podSelector"]}]
    peers, dns = policy["egress"]
    assert peers == {"to": own_pods, "ports": ports}
    assert policy["ingress"] == [{"from": own_pods, "ports": ports}]
    assert dns["to"] and {each["port"] for each in dns["ports"]} == {53}
    assert objects["Service"]["spec"]["sessionAffinity"] == "None"
    without_dns = rendered(MOST | {"networkPolicy": {"dns": []}})
    assert without_dns["NetworkPolicy"]["spec"]["egress"] == [peers]


@pytest.mark.slow
def test_the_autoscaler_has_the_adapters_metrics_and_shrinks_only_if_streams_can_move():
    def targets(objects):
        metrics = [each["pods"] for each in objects["HorizontalPodAutoscaler"]["spec"]["metrics"]]
        return {each["metric"]["name"]: each["target"]["averageValue"] for each in metrics}

    def shrinks(objects):
        return "policies" in objects["HorizontalPodAutoscaler"]["spec"]["behavior"]["scaleDown"]

    rules = yaml.safe_load((ROOT / "deploy/prometheus/adapter.yaml").read_text())["rules"]
    fleet = rendered(MOST)
    assert targets(fleet).keys() == {rule["name"]["as"] for rule in rules}
    assert shrinks(fleet) and "replicas" not in fleet["StatefulSet"]["spec"]

    given = dict.fromkeys(targets(fleet)) | {"ringserve_stream_queued_tokens": 2_000_000}
    alone = rendered(LEAST | {"autoscaling": {"enabled": True, "targets": given}})
    assert targets(alone) == {"ringserve_stream_queued_tokens": "2000000"} and not shrinks(alone)


def misspellings(values):
    """For each mapping of the chart's own names, the values with one more name in it."""
    yield {"misspelt": 1}
    for name, inner in values.items():
        if isinstance(inner, dict) and inner and name not in ("limits", "requests"):
            yield from ({name: each} for each in misspellings(inner))


@pytest.mark.slow
def test_an_unknown_value_is_an_error_at_every_level():
    for values in misspellings(yaml.safe_load((CHART / "values.yaml").read_text())):
        complaint = helm("template", values)
        assert "schema" in complaint and "misspelt" in complaint, values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({}, "Set model.volume"),
        (LEAST | {"replicas": "three"}, "replicas"),
        (LEAST | {"strictPrivacy": "false"}, "strictPrivacy"),
        (LEAST | {"audit": {"size": "1 GB"}}, "size"),
        (MOST | {"tlsSecret": ""}, "a certificate for bank-ringserve-pods.ns.svc"),
        (MOST | {"autoscaling": {"enabled": True, "minReplicas": 9}}, "minReplicas is above"),
    ],
)
def test_a_wrong_value_is_named(values, complaint):
    output = helm("template bank", values)
    assert output.startswith("Error") and complaint in output
