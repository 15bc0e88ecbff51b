"""`ringserve verify`: start servers with the operator's flags, and look for what they keep."""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

from websockets.exceptions import WebSocketException

from ringserve.cli import serve
from ringserve.errors import RingserveError
from ringserve.privacy.allocator import environment_without_wiping
from ringserve.privacy.verify import memory, traces
from ringserve.privacy.verify.examination import Examination, Traits
from ringserve.privacy.verify.probe import Probe, random_word
from ringserve.privacy.verify.report import Report
from ringserve.privacy.verify.subject import Setup, Subject, with_tls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    serve.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.distributed_executor_backend == "ray":
        raise RingserveError(
            "Ray's ranks are not this server's children, so their memory cannot be checked. Pass "
            "--distributed-executor-backend mp, with sizes that fit this host."
        )
    memory.check_right_to_read()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a stopped server would be left
    with tempfile.TemporaryDirectory(prefix="ringserve-verify-") as folder:
        try:
            report = _verify(args, Path(folder))
        except (OSError, HTTPException, WebSocketException) as error:
            raise RingserveError(f"The server stopped answering: {error!r}.") from None
    print(json.dumps(report.as_json(), indent=2) if args.json else report.as_text())
    return 0 if report.passed else 1


def _verify(args: argparse.Namespace, folder: Path) -> Report:
    # The servers inherit a Hugging Face token, which so stays off their command lines.
    private = ("--json", args.hf_token)
    flags = [
        argument
        for argument in args.arguments
        if argument not in private and not argument.startswith("--hf-t")
    ]
    has_tls = args.ssl_certfile is not None
    secure = with_tls(flags, folder, has_certificate=has_tls, mutual=bool(args.ssl_cert_reqs))
    own = secure if has_tls else Setup(flags, None)
    traits = Traits(
        args.enable_prefix_caching or bool(args.enable_response_store),
        min(args.max_num_seqs, args.max_num_queued_reqs) > 1,
    )
    passage = " ".join(random_word(6) for _ in range(16))
    is_local = Path(args.model).is_dir()
    report = Report()

    lax = replace(own, flags=[*own.flags, "--no-strict-privacy"])
    with _running("control", lax, folder, environment_without_wiping(os.environ)) as subject:
        section = "Control: with wiping off, the same scan must find the secrets"
        control, samples = Examination(subject, traits, passage).control(section)
    report.findings += control

    if not has_tls:
        with _running("TLS", secure, folder, os.environ) as subject:
            examination = Examination(subject, traits, passage)
            report.findings += examination.path_findings("Memory, with TLS added to the flags")

    with _running("main", own, folder, os.environ) as subject:
        if not is_local:
            subject.outbound.clear()
        report.server = [line for line in subject.log().splitlines() if line.startswith("Model:")]
        writes = traces.unexplained_writes(subject)
        examination = Examination(subject, traits, passage)
        section = f"Memory, {'with' if has_tls else 'without'} TLS"
        report.findings += examination.path_findings(section)
        report.findings += examination.number_findings(section, samples)
        with contextlib.closing(Probe(subject)) as probe:
            report.findings += traces.network_findings(subject, probe, is_local)
        report.findings += traces.running_findings(subject, writes, examination.piped_bytes)
    report.findings += traces.file_findings(subject, examination.secrets)
    report.findings += traces.promise_findings(subject)
    return report


def _running(
    name: str, setup: Setup, folder: Path, environment: Mapping[str, str]
) -> contextlib.AbstractContextManager[Subject]:
    print(f"Examining the {name} server.", file=sys.stderr, flush=True)
    return Subject(setup, folder / name, environment).running()
