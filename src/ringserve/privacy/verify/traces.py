"""What a server might leave outside its memory: on disk, and on the network."""

import re
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

from ringserve.privacy.audit_chain import BrokenChainError, check_chain
from ringserve.privacy.promises import WARNING
from ringserve.privacy.verify.probe import Probe, Secret
from ringserve.privacy.verify.report import Finding, judged
from ringserve.privacy.verify.subject import Subject

_DISK, _NETWORK = "Disk", "Network"


def unexplained_writes(subject: Subject) -> int:
    """What the front end and the core have passed to write(2), less what is in the two logs."""
    with subject.stopped():
        written: int = sum(each.io_counters().write_chars for each in subject.processes()[:2])
        audit = subject.audit_path.read_bytes()
        head = Path(f"{subject.audit_path}.head").stat().st_size  # rewritten with each record
        return written - subject.log_path.stat().st_size - len(audit) - head * audit.count(b"\n")


def running_findings(subject: Subject, writes_at_start: int, piped: int) -> Iterator[Finding]:
    written = unexplained_writes(subject) - writes_at_start - piped
    detail = f"{written} bytes besides its two logs, and {piped} during the large schema's trial"
    yield judged(_DISK, "writes", written == 0, detail)
    processes = subject.processes()
    elsewhere = {
        file.path
        for process in processes
        for file in process.open_files()
        if file.mode != "r" and not Path(file.path).is_relative_to(subject.folder.resolve())
    }
    yield judged(_DISK, "other files open for writing", not elsewhere, ", ".join(elsewhere) or "0")
    dumping = sum(process.rlimit(resource.RLIMIT_CORE) != (0, 0) for process in processes)
    yield judged(_DISK, "core dumps", not dumping, f"on in {dumping} of {len(processes)} processes")
    locked = sum(_status(process.pid, "VmLck") > 0 for process in processes)
    swapped = sum(_status(process.pid, "VmSwap") for process in processes)
    detail = f"{swapped} KiB swapped out; {locked} of {len(processes)} processes locked in memory"
    yield judged(_DISK, "swap", not swapped, detail)


def file_findings(subject: Subject, secrets: Sequence[Secret]) -> Iterator[Finding]:
    """For a server that has stopped, and so has written all that it will."""
    files = [path.read_bytes() for path in subject.folder.rglob("*") if path.is_file()]
    forms = [form for secret in secrets for form in secret.patterns()]
    copies = sum(content.count(form) for content in files for form in forms)
    detail = f"{copies} copies in {len(files)} files"
    yield judged(_DISK, "log, audit log and temporary folder", not copies, detail)
    try:
        records = check_chain([subject.audit_path]).last.link.seq
        yield judged(_DISK, "audit log's chain", True, f"{records} records, intact")
    except BrokenChainError as error:
        yield judged(_DISK, "audit log's chain", False, str(error))


def network_findings(subject: Subject, probe: Probe, is_local: bool) -> Iterator[Finding]:
    peers = ", ".join(sorted(subject.outbound)) or "0"
    span = "from its start" if is_local else "once the model was loaded from a hub"
    yield judged(_NETWORK, "outbound connections", not subject.outbound, f"{peers}, {span}")
    policy = probe.send("GET", "/").getresponse().getheader("Content-Security-Policy", "")
    # A keyword has quotes, and a host or a scheme has none.
    sources = {word for rule in policy.split(";") for word in rule.split()[1:] if word[0] != "'"}
    closed = "default-src 'none'" in policy and sources <= {"data:", "blob:"}
    detail = "none, by its Content-Security-Policy" if closed else f"its policy is {policy!r}"
    yield judged(_NETWORK, "other sites that the page may load", closed, detail)


def promise_findings(subject: Subject) -> Iterator[Finding]:
    for line in subject.log().splitlines():
        if line.startswith(WARNING):
            detail = line.removeprefix(WARNING)
            yield Finding("Promises that do not hold here", "said at start-up", "note", detail)


def _status(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(rf"^{field}:\s*(\d+)", status, re.MULTILINE)))
