#!/usr/bin/env python3
"""`warpsmith bench` from a checkout. See --help for the flags that set sizes.

benchmarks/cuda_kernels.py --reduce-n 100000000 --ladder
ncu --nvtx --kernel-name-base demangled -k regex:warpsmith benchmarks/cuda_kernels.py --once
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))
    from warpsmith.cli import main

    sys.exit(main(["bench", *sys.argv[1:]]))
