"""`ringserve quantize`: write an FP8 or an int4 checkpoint."""

import argparse
import signal
import sys
from pathlib import Path

from ringserve.models.checkpoint import resolve_model
from ringserve.models.compressors import COMPRESSORS
from ringserve.models.convert import write_quantized


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or an empty folder")
    parser.add_argument("--scheme", choices=COMPRESSORS, default="fp8", help="default: fp8")
    parser.add_argument("--revision", help="a branch, tag or commit of the model")


def run(args: argparse.Namespace) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # as exceptions, they remove the draft
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    source = resolve_model(args.model, args.revision)
    size = write_quantized(source, args.out.expanduser(), args.scheme)
    print(f"Wrote {args.out}, with {size / 1e6:,.0f} MB of weights.")
    return 0
