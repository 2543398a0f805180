"""Show the cache of compiled code, or clear users' own kernels from it."""

import argparse

from .._native import cache, store
from .output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove what warpsmith.jit compiled")


def run(options: argparse.Namespace) -> int:
    roots = cache.roots() or [cache.writable_root()]
    folders = [root / "jit" for root in roots]
    if options.clear:
        for folder in folders:
            store.shrink(folder, 0)
    entries = [entry for folder in folders for entry in store.entries(folder)]
    jit_bytes, limit = sum(map(store.size_of, entries)), store.size_limit()
    other_bytes = sum(store.size_of(root / part) for root in roots for part in ("ready", "work"))
    if options.json:
        print_json(
            {
                "folder": str(roots[0]),
                "jit_entries": len(entries),
                "jit_bytes": jit_bytes,
                "jit_limit": limit,
                "native_bytes": other_bytes,
            }
        )
    else:
        print(roots[0])
        print(
            f"Your kernels: {len(entries)}, in {jit_bytes / 2**20:.1f} of {limit / 2**20:.0f} MiB"
        )
        print(f"Builds of warpsmith itself: {other_bytes / 2**20:.1f} MiB")
    return 0
