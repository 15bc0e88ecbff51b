"""The systemd unit and its flags."""

import shutil
import sys

import pytest

from ringserve.cli import serve
from ringserve.cli.parser import FlagParser
from tests.support.wheels import ROOT, run

UNIT = ROOT / "deploy/systemd/ringserve.service"


def test_the_server_takes_the_example_flags_and_has_time_to_drain():
    parser = FlagParser()
    serve.add_arguments(parser)
    flags = parser.parse_flags(["--config", str(UNIT.with_name("config.yaml"))])
    unit = dict(line.split("=", 1) for line in UNIT.read_text().splitlines() if "=" in line)
    assert flags.strict_privacy and int(unit["TimeoutStopSec"]) > flags.shutdown_timeout
    assert str(flags.audit_log).startswith(f"/var/log/{unit['LogsDirectory']}/")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_it_valid_and_hardened(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/ringserve/bin/ringserve", sys.executable))
    assert UNIT.name not in run("systemd-analyze", "verify", unit)  # it names a file to complain
    assert " OK " in run("systemd-analyze", "security", "--offline=true", "--threshold=15", unit)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_drop_in_for_gpus_hides_no_device(tmp_path):
    unit = tmp_path / UNIT.name
    settings = UNIT.read_text() + UNIT.with_name("gpu.conf").read_text()
    unit.write_text(settings.replace("/opt/ringserve/bin/ringserve", sys.executable))
    assert UNIT.name not in run("systemd-analyze", "verify", unit)
    report = run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)
    assert "Service has no device ACL" in report and "has access to hardware devices" in report
