"""Say whether the kernels run here and, if not, why."""

import argparse

from .._native.status import status
from .output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-native", action="store_true", help="exit with 1 unless they run")


def run(options: argparse.Namespace) -> int:
    report = status()
    (print_json if options.json else print)(report)
    return int(options.require_native and not report["native"])
