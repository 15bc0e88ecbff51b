"""Appends to the audit log, through rotations, kills and a full disk."""

import contextlib
import fcntl
import logging
import os
import stat
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ringserve.errors import StartupError
from ringserve.privacy.audit_chain import (
    MAX_RECORD_BYTES,
    ORIGIN,
    BrokenChainError,
    ChainLink,
    read_entry,
    seal,
)

MAX_WAITING_RECORDS = 100_000

logger = logging.getLogger(__name__)


class AuditLog:
    """For one thread. Each record is one unbuffered write, so a kill loses none that was written.

    FILE.head holds the latest link. The chain goes on from it when FILE was rotated away, and it
    is the lock that keeps a second server out.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: deque[dict[str, Any]] = deque()
        self._lost = 0
        self._failing = False
        try:
            with contextlib.ExitStack() as on_failure:
                self._file = _open(path, os.O_APPEND)
                on_failure.callback(os.close, self._file)
                if not stat.S_ISREG(os.fstat(self._file).st_mode):
                    raise StartupError(f"--audit-log {path} is not a regular file. Name one.")
                self._head = _open(path.with_name(f"{path.name}.head"))
                on_failure.callback(os.close, self._head)
                fcntl.flock(self._head, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._link, torn = self._recover()
                self._append(_stamped("start", {"discarded_bytes": torn} if torn else {}))
                on_failure.pop_all()
        except BlockingIOError:
            raise StartupError(
                f"--audit-log {path} is in use by another server. Give each its own file."
            ) from None
        except OSError as error:
            raise StartupError(f"--audit-log {path} cannot be written: {error.strerror}.") from None

    def admit(self, event: str, **fields: Any) -> bool:
        """Record work that is about to begin. If this fails, the work must not begin."""
        return self.flush() and self._try(_stamped(event, fields))

    def record(self, event: str, **fields: Any) -> None:
        """Record what has happened: now, or once the disk has room."""
        if len(self._waiting) < MAX_WAITING_RECORDS:
            self._waiting.append(_stamped(event, fields))
        else:
            self._lost += 1
        self.flush()

    def flush(self) -> bool:
        """Write the records that wait. Returns whether the log works."""
        while self._waiting:
            if not self._try(self._waiting[0]):
                return False
            self._waiting.popleft()
        if self._failing and self._try(_stamped("resumed", {"lost_records": self._lost})):
            self._failing, self._lost = False, 0
            logger.warning("The audit log can be written again.")
        return not self._failing

    def close(self) -> None:
        self.record("stop")
        if self._waiting:
            logger.error("%d audit records could not be written.", len(self._waiting) + self._lost)
        for descriptor in (self._file, self._head):
            with contextlib.suppress(OSError):
                os.fsync(descriptor)
            os.close(descriptor)

    def _try(self, fields: dict[str, Any]) -> bool:
        try:
            self._follow_rotation()
            self._append(fields)
        except OSError as error:
            if not self._failing:
                logger.error("The audit log cannot be written: %s. Refusing work.", error.strerror)
            self._failing = True
            return False
        return True

    def _append(self, fields: dict[str, Any]) -> None:
        line, link = seal(fields, self._link)
        size = os.fstat(self._file).st_size
        try:
            while line:
                line = line[os.write(self._file, line) :]
            os.pwrite(self._head, f"{link.seq:020} {link.hash}\n".encode(), 0)
        except OSError:
            os.ftruncate(self._file, size)
            raise
        self._link = link

    def _follow_rotation(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), os.fstat(self._file)):
                return
        rotated, self._file = self._file, _open(self._path, os.O_APPEND)
        os.close(rotated)

    def _recover(self) -> tuple[ChainLink, int]:
        """The chain's end, and the size of a record that a power cut tore, which is removed."""
        size = os.fstat(self._file).st_size
        tail = os.pread(self._file, 2 * MAX_RECORD_BYTES, max(0, size - 2 * MAX_RECORD_BYTES))
        *lines, torn = tail.split(b"\n")
        try:
            links = [read_entry(lines[-1]).link] if lines else [ORIGIN]
            if torn and not lines and not torn.startswith(b'{"v":'):
                read_entry(torn)
            if head := os.pread(self._head, 100, 0).split():
                links.append(ChainLink(int(head[0]), head[1].decode()))
        except (BrokenChainError, ValueError, IndexError):
            raise StartupError(
                f"--audit-log {self._path} does not end in a sound record, or its .head file is "
                "damaged. Check it with `ringserve audit`, and move it away."
            ) from None
        if torn:
            os.ftruncate(self._file, size - len(torn))
        # If the file's last records were cut off, going on from the head leaves the gap visible.
        return max(links, key=lambda link: link.seq), len(torn)


def _open(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o640)


def _stamped(event: str, fields: dict[str, Any]) -> dict[str, Any]:
    time = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {"time": time, "event": event, **fields}
