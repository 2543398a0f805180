"""The `warpsmith` command. Reports go to standard output, and everything else to standard error."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from .._native.errors import BuildError, UnavailableError
from . import bench, build, cache, profile, status, tune, verify


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="warpsmith", description="CUDA kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"warpsmith {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (status, build, verify, tune, bench, profile, cache):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    try:
        code: int = options.run(options)
    except (BuildError, UnavailableError, ValueError) as error:
        print(f"warpsmith: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return code
