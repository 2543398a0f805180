"""Build the binding now instead of at first use, and the kernels if they are missing."""

import argparse

from .._native import loader
from .output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="build both again, for this machine")


def run(options: argparse.Namespace) -> int:
    library = loader.build(force=options.force)
    report = {
        "architectures": library.manifest.architectures,
        "library": str(library.file),
        "binding": str(loader.find_binding()),
    }
    if options.json:
        print_json(report)
    else:
        print(f"Kernels for {', '.join(library.manifest.architectures)}: {report['library']}")
        print(f"Binding: {report['binding']}")
    return 0
