"""Notices that files have changed, and waits until their writer seems to be done.

It compares contents, once a second. inotify would miss a swapped link, which is how Kubernetes
updates a Secret, and the kubelet changes a file's times without changing the file.
"""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ringserve.errors import StartupError

POLL_SECONDS = 1.0
# A file that took another's place was complete before. One that is rewritten in place may not be.
_POLLS_IF_REPLACED = 1
_POLLS_IF_REWRITTEN = 4


@dataclass(frozen=True, slots=True)
class _Version:
    digest: bytes | None = None  # None if the file cannot be read
    inode: tuple[int, int] | None = None
    ends_in_line_break: bool = False


class FileWatch:
    """Make it before the files are first read, so that no change falls in between."""

    def __init__(self, paths: Iterable[str | Path | None]) -> None:
        # A pipe, such as a shell's <(...), can be read only once.
        regular = [Path(path) for path in paths if path and os.path.isfile(path)]
        self._seen = {path: _version(path) for path in regular}
        self._taken = self._digests()
        self._rewritten: set[Path] = set()
        self._quiet_polls = 0

    def poll(self) -> bool:
        """Whether the files differ from those last taken, and have stopped changing."""
        self._quiet_polls = 0 if self._look() else self._quiet_polls + 1
        wait = _POLLS_IF_REWRITTEN if self._rewritten else _POLLS_IF_REPLACED
        return self._digests() != self._taken and self._quiet_polls >= wait

    def take(self) -> None:
        """Call before reading the files. They are not due again until they change again."""
        self._look()
        self._taken = self._digests()

    def check_whole(self) -> None:
        """Call after reading the files. A key that is cut short would still be a valid key."""
        if self._look():
            self._taken = []
            raise StartupError("A file changed while it was read. It will be read again.")
        for path in sorted(self._rewritten):
            if not self._seen[path].ends_in_line_break:
                raise StartupError(
                    f"{path} was rewritten and does not end in a line break, so it may be "
                    "half-written. End it with one, or send SIGHUP."
                )

    def _look(self) -> bool:
        """Whether any file has changed since the last look."""
        before = self._digests()
        for path, old in self._seen.items():
            self._seen[path] = new = _version(path)
            if new.inode != old.inode:
                self._rewritten.discard(path)
            elif new.digest != old.digest:
                self._rewritten.add(path)
        return self._digests() != before

    def _digests(self) -> list[bytes | None]:
        return [version.digest for version in self._seen.values()]


def _version(path: Path) -> _Version:
    try:
        with path.open("rb") as file:
            status, digest = os.fstat(file.fileno()), hashlib.file_digest(file, "sha256")
            file.seek(max(0, file.tell() - 2))  # a line break has two bytes in UTF-16
            return _Version(digest.digest(), (status.st_dev, status.st_ino), b"\n" in file.read())
    except OSError:
        return _Version()
