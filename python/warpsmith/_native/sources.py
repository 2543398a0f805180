"""Where the C++ sources and the built parts are, and hashes that say whether they match."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the sources inside the package; a checkout has them at its top.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent.parent / "csrc"
# What the install built.
BUILT = PACKAGE / "_built"

_SUFFIXES = {".h", ".cuh", ".cpp", ".cu", ".cmake", ".txt"}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def source_files(root: Path, *folders: str) -> list[Path]:
    found = (path for folder in folders for path in (root / folder).rglob("*"))
    return sorted(path for path in found if path.suffix in _SUFFIXES)


def hash_files(root: Path, files: Iterable[Path]) -> str:
    """Of names and contents alone, so that neither moving nor touching the files changes it."""
    return digest(*((path.relative_to(root).as_posix(), path.read_bytes()) for path in files))


def library_hash(root: Path = CSRC) -> str:
    files = source_files(root, "core", "device", "kernels", "cmake")
    return hash_files(root, [root / "CMakeLists.txt", *files])


def binding_hash(root: Path = CSRC) -> str:
    headers = [path for path in source_files(root, "core", "kernels") if path.suffix == ".h"]
    return hash_files(root, [*source_files(root, "bindings"), *headers])


def csrc_hash(root: Path = CSRC) -> str:
    """Names the code that a recorded result was measured on."""
    return digest(library_hash(root), binding_hash(root))
