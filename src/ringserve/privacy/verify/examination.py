"""Take a server down every path, and after each look for what it kept."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ringserve.privacy.verify import memory, paths, traces
from ringserve.privacy.verify.probe import TEXT, TOKEN_IDS, Probe, Secret, read_reply
from ringserve.privacy.verify.report import Finding, judged
from ringserve.privacy.verify.subject import Subject

# A server has this long to wipe, in all less than the 5 s for which it keeps a connection alive.
_WAITS = (0.3, 0.3, 0.6, 1.0, 2.0)


@dataclass(frozen=True)
class Traits:
    """What the operator's flags change about the checks."""

    keeps_requests: bool  # as prefixes or stored responses, until they are erased
    runs_two_requests: bool


class Examination:
    def __init__(self, subject: Subject, traits: Traits, passage: str) -> None:
        """Every server of a run takes in the same random `passage`."""
        self.secrets: list[Secret] = []
        self.piped_bytes = 0  # that the server wrote to its own children
        self._subject = subject
        self._traits = traits
        self._passage = passage
        self._older_scan = memory.Scan()

    def control(self, section: str) -> tuple[list[Finding], memory.Samples]:
        """With wiping off the scan must find copies. Also returns the passage's samples."""
        with self._stream_holding(self._passage):
            samples = self._sample()
        totals: Counter[str] = Counter()
        for _, path in self._paths():
            with self._taken(path) as secret:
                totals += self._scan(secret).copies
            if totals[TEXT] and totals[TOKEN_IDS]:
                break
        extent = f"in the first {len(self.secrets)} of the paths"
        findings = [
            judged(section, f"copies of {kind}", totals[kind] > 0, f"{totals[kind]} found {extent}")
            for kind in (TEXT, TOKEN_IDS)
        ]
        return findings, samples

    def path_findings(self, section: str) -> Iterator[Finding]:
        for name, path in self._paths():
            with self._taken(path) as secret:
                for _ in _patiently():
                    if not (scan := self._scan(secret)).copies.total():
                        break
            self._older_scan = scan
            kinds = ", ".join(f"{count} of {kind}" for kind, count in scan.copies.items() if count)
            detail = f"{scan.copies.total()} copies in {scan.size / 1e6:,.0f} MB"
            yield judged(section, name, not kinds, f"{detail}: {kinds}" if kinds else detail)

    def number_findings(self, section: str, control: memory.Samples) -> Iterator[Finding]:
        """Look for the cache, activations and logits, which no search for text would find.

        Their bytes are those that two servers both hold while a stream has the passage, and that
        this one did not hold for another text of the same length.
        """
        with self._stream_holding(None):
            unrelated = self._sample()
        with self._stream_holding(self._passage):
            derived = np.setdiff1d(np.intersect1d(self._sample(), control), unrelated)
        name = "cache, activations and logits"
        if not derived.size:
            yield Finding(section, name, "note", "none was seen in the host's memory, even in use")
            return
        yield self._numbers_left(section, name, derived)
        if self._traits.runs_two_requests:
            with self._probe() as probe:
                paths.keep_busy(probe)
                with self._stream_holding(self._passage):
                    pass
                yield self._numbers_left(section, "the same, beside other work", derived)

    def _numbers_left(self, section: str, name: str, derived: memory.Samples) -> Finding:
        for _ in _patiently():
            if not (left := np.intersect1d(self._sample(), derived).size):
                break
        detail = f"{left} left of {derived.size} samples seen while the stream was open"
        return judged(section, name, not left, detail)

    def _paths(self) -> list[tuple[str, paths.Path]]:
        with self._probe() as probe:
            stream = probe.socket()
            left_out = [*paths.NEED_A_TEMPLATE] if stream.open()["format"] == "raw" else []
            stream.call("close", "closed")
        if not self._traits.runs_two_requests:
            left_out.append(paths.beside_other_work)
        return [(name, path) for name, path in paths.PATHS.items() if path not in left_out]

    @contextlib.contextmanager
    def _taken(self, path: paths.Path) -> Iterator[Secret]:
        with self._probe() as probe:
            self.secrets.append(secret := probe.secret())
            written = traces.unexplained_writes(self._subject)
            path(probe, secret)
            if path is paths.large_schema:
                self.piped_bytes += traces.unexplained_writes(self._subject) - written
            if self._traits.keeps_requests and path is not paths.response_socket:
                read_reply(probe.send("DELETE", "/v1/streams"))
            yield secret

    @contextlib.contextmanager
    def _stream_holding(self, text: str | None) -> Iterator[None]:
        """None stands for filler of the passage's length."""
        with self._probe() as probe:
            token_ids, filler = probe.tokenize(self._passage), paths.filler(probe)
            if text is None:
                token_ids = [filler] * len(token_ids)
            stream = probe.socket()
            stream.open(format="raw")
            stream.call("append", "appended", token_ids=token_ids, logprobs=True)
            # A draft model reads the passage only for a reply.
            stream.call("generate", "done", max_tokens=16, logit_bias={filler: 100})
            yield
            stream.call("close", "closed")

    def _probe(self) -> contextlib.closing[Probe]:
        return contextlib.closing(Probe(self._subject))

    def _scan(self, secret: Secret) -> memory.Scan:
        with self._subject.stopped() as pids:
            return memory.scan(pids, secret.patterns(), self._older_scan)

    def _sample(self) -> memory.Samples:
        with self._subject.stopped() as pids:
            return memory.sample(pids)


def _patiently() -> Iterator[None]:
    for seconds in _WAITS:
        time.sleep(seconds)
        yield
