"""`ringserve audit`: check an audit log's hash chain."""

import argparse
from pathlib import Path

from ringserve.privacy.audit_chain import ORIGIN, check_chain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="a log and its rotations, or their .gz"
    )
    parser.add_argument(
        "--expect", metavar="HASH", help="a hash from an earlier check, which must still be there"
    )


def run(args: argparse.Namespace) -> int:
    # A pattern such as audit.jsonl* also matches FILE.head, which is not part of the log.
    summary = check_chain([path for path in args.files if path.suffix != ".head"], args.expect)
    first, last = summary.first, summary.last
    print(f"Records {first.link.seq} to {last.link.seq} are intact: {first.time} to {last.time}.")
    if first.previous != ORIGIN:
        print(f"The {first.previous.seq} records before them are not in these files.")
    print(f"Last hash: {last.link.hash}")
    return 0
