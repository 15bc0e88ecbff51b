"""One model on two Ray nodes, each in a network namespace of its own."""

import os
import secrets
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.parallel.namespaces import ip, two_hosts
from tests.parallel.servers import check_failure, has_ended, ranks_of, served_name, wipes
from tests.support.engines import greedy, random_ids, running, scored, submit
from tests.support.server import SERVE, serve, wait_until

pytestmark = pytest.mark.slow

RAY = Path(sys.executable).with_name("ray")
FLAGS = ("--distributed-executor-backend", "ray", "--kv-cache-memory-bytes", "4M")
FLAGS += ("--max-model-len", "512")
PROMPT = random_ids(40, seed=secrets.randbits(32))


@pytest.fixture
def network():
    # A short path, since Ray keeps Unix sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, two_hosts() as (head, other):
        # Without this file the head asks cloud metadata services who it is, reports or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        for host in (head, other):
            # Ray finds its own address by looking up the route to this one, so make it local.
            ip(
                "-n",
                host.name,
                "route",
                "add",
                "local",
                "8.8.8.8",
                "dev",
                "lo",
                "src",
                host.address,
            )
        env = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        yield SimpleNamespace(head=head, other=other, home=Path(home), env=env)


@pytest.fixture
def cluster(network, request):
    """Its parameter is the number of GPUs that each node claims to have."""
    address = f"{network.head.address}:6379"
    roles = (("--head", "--include-dashboard=false"), ("--address", address))
    for host, role in zip((network.head, network.other), roles, strict=True):
        start = host.command(RAY, "start", *role, "--node-ip-address", host.address)
        start += ["--disable-usage-stats", "--num-cpus=1", "--object-store-memory=80000000"]
        start += [f"--num-gpus={getattr(request, 'param', 0)}"]
        subprocess.run(start, env=os.environ | network.env, check=True)
    network.env |= {"RAY_ADDRESS": address}
    with network.head.entered():
        yield network


def ranks_on(host):
    return {rank for pid in host.pids() for rank in ranks_of(psutil.Process(pid))}


def check_service(server, cluster, model):
    """The answer is that of one process, and each node has one rank, which is returned."""
    body = {"model": served_name(server), "prompt": PROMPT, "max_tokens": 8, "logprobs": 0}
    body |= {"temperature": 0, "ignore_eos": True}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).raise_for_status()
    with running(model) as engine:
        expected = [logprob for _, logprob in scored(submit(engine, PROMPT, greedy(8, logprobs=0)))]
    ours = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert ours == pytest.approx(expected, abs=1e-3)
    ranks = []
    for host in (cluster.head, cluster.other):
        (rank,) = ranks_on(host)
        assert wipes(rank)
        with host.entered():
            listening = [each for each in rank.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {host.address}
        ranks.append(rank)
    return ranks


def test_a_node_is_killed(cluster, tiny_model):
    with serve("-tp", 2, *FLAGS, model=tiny_model, env=cluster.env) as server:
        ranks = check_service(server, cluster, tiny_model)
        assert f"on {cluster.other.address}" in check_failure(server, ranks, cluster.other.kill)


def test_the_link_is_cut(cluster, tiny_model):
    with serve("-pp", 2, *FLAGS, model=tiny_model, env=cluster.env) as server:
        ranks = check_service(server, cluster, tiny_model)
        message = check_failure(server, ranks, cluster.other.unplug)
        assert f"on {cluster.other.address} has been silent" in message


def test_ray_sees_no_token_and_no_rank_outlives_the_server(cluster, tiny_model):
    with serve("-tp", 2, *FLAGS, model=tiny_model, env=cluster.env) as server:
        ranks = check_service(server, cluster, tiny_model)
        files = [path for path in cluster.home.rglob("*") if path.is_file()]
        assert len(files) > 10
        # The object store is a file without a name, which each raylet holds open.
        pids = [pid for host in (cluster.head, cluster.other) for pid in host.pids()]
        stores = [fd for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*") if is_store(fd)]
        assert stores
        spellings = [array(code, PROMPT[:8]).tobytes() for code in "iq"]
        spellings.append(str(PROMPT[:8])[1:-1].encode())
        for path in files + stores:
            content = path.read_bytes()
            assert not any(spelling in content for spelling in spellings), path
        server.process.kill()
        wait_until(lambda: all(map(has_ended, ranks)), 10)

    # The cluster is free for the next server, which also stops cleanly.
    with serve("-tp", 2, *FLAGS, model=tiny_model, env=cluster.env) as server:
        ranks = check_service(server, cluster, tiny_model)
    assert server.process.returncode == 0
    assert all(map(has_ended, ranks))
    assert "3 ranks need 3 CPUs" in refusal(tiny_model, cluster.env, "-tp", "3")


PLACE = """
from ringserve.config import EngineConfig
from ringserve.execution.ranks.cluster import RaySpawner
from ringserve.execution.ranks.group import _assign
for size in (2, 4):
    spawner = RaySpawner("cuda", 4, size)
    assignments = _assign(EngineConfig(tensor_parallel_size=size), None, spawner)
    print([each.host[-1] for each in spawner.placements], assignments[0].stage_on_one_host)
    spawner.stop()
"""


@pytest.mark.parametrize("cluster", [3], indirect=True)
def test_a_tensor_group_stays_on_one_host_or_says_that_it_cannot(cluster):
    command = [sys.executable, "-c", PLACE]
    done = subprocess.run(command, env=os.environ | cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "['1', '1', '2', '2'] True" in done.stdout and "'2'] False" in done.stdout
    assert done.stderr.count("No host had") == done.stderr.count("No host had 4 free GPUs") == 1


def is_store(descriptor):
    try:
        return "plasma" in os.readlink(descriptor) and descriptor.is_file()
    except OSError:
        return False


def refusal(model, env, *flags):
    command = [*SERVE, model, "--port", "0", *FLAGS, *flags]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


def test_without_a_cluster(network, tiny_model):
    with network.head.entered():
        assert "No Ray cluster was found" in refusal(tiny_model, network.env)
