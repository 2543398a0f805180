"""The part of the cache that holds users' own code: checked before use, and limited in size.

An entry is a folder that appears whole, by a rename. Its manifest has the hash of each file in it
and of each file that it was made from, so a damaged or outdated entry is told from a good one.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from . import cache, trust

Loaded = TypeVar("Loaded")
# Fills its first folder, which will then be renamed to the second. Returns the files that it
# depends on. One may be absent, and a relative one is looked for from each process's own folder.
Builder = Callable[[Path, Path], Iterable[Path]]

_MANIFEST = "manifest.json"
# Only folders that hold this file are ever evicted: the cache may lie among other people's.
_MARK = "made-by-warpsmith"
_DEFAULT_LIMIT = "2G"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def size_limit() -> int:
    text = os.environ.get("WARPSMITH_CACHE_SIZE", "").strip() or _DEFAULT_LIMIT
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMG]?)I?B?", text.upper())
    if match is None:
        raise ValueError(f"WARPSMITH_CACHE_SIZE is {text!r}; wanted a size such as 500M or 2G")
    return int(float(match[1]) * _UNITS[match[2]])


def hash_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _hash_if_there(file: Path) -> str | None:
    return hash_of(file) if file.is_file() else None


def _is_good(entry: Path) -> bool:
    try:
        manifest = json.loads((entry / _MANIFEST).read_bytes())
        return (
            trust.is_sealed(entry)
            and all(hash_of(entry / name) == was for name, was in manifest["files"].items())
            and all(_hash_if_there(Path(name)) == was for name, was in manifest["inputs"].items())
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return False


def _write_manifest(staged: Path, inputs: Iterable[Path], began_ns: int) -> None:
    files = {file.name: hash_of(file) for file in staged.iterdir() if file.is_file()}
    hashes = {str(file): _hash_if_there(file) for file in inputs}
    now_ns = _file_clock(staged)
    for name, hashed in hashes.items():
        # One that was saved during the build may have been read before that.
        if hashed and began_ns < os.stat(name).st_mtime_ns <= now_ns:
            hashes[name] = ""
    (staged / _MANIFEST).write_text(json.dumps({"files": files, "inputs": hashes}))


def _file_clock(folder: Path) -> int:
    """The time as files are stamped with it, which lags the system's clock."""
    folder.touch()
    return folder.stat().st_mtime_ns


def _lock_file(folder: Path, key: str) -> Path:
    """Keys share 256 locks, since a lock file can never safely be deleted."""
    return folder / "locks" / key[:2]


def _build(entry: Path, build: Builder) -> None:
    # A folder of its own: a killed build's compilers may still be writing to the last one.
    staged = Path(tempfile.mkdtemp(prefix=f"{entry.name}.", dir=entry.parent))
    try:
        (staged / _MARK).touch()
        began_ns = _file_clock(staged)
        _write_manifest(staged, build(staged, entry), began_ns)
        trust.seal(staged)
        staged.chmod(0o755)
        _remove(entry)
        staged.rename(entry)
    finally:
        _remove(staged)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def obtain(
    key: str, build: Builder, load: Callable[[Path], Loaded], what: str, root: Path | None = None
) -> Loaded:
    """`load(entry)` for the entry named by the digest `key`, built first unless it is good."""
    limit = size_limit()
    for folder in (place / "jit" for place in cache.roots(root)):
        if not os.access(folder, os.W_OK) and _is_good(folder / key):
            return load(folder / key)

    folder = cache.writable_root(root, ["jit"]) / "jit"
    (folder / "locks").mkdir(mode=0o755, exist_ok=True)
    entry = folder / key
    with cache.taking_turns(_lock_file(folder, key), what):
        was_good = _is_good(entry)
        if not was_good:
            _build(entry, build)
        entry.touch()
        loaded = load(entry)
    if not was_good:
        shrink(folder, limit, keep=entry)
    return loaded


def size_of(folder: Path) -> int:
    """Of what is there, while other processes add and remove files."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def entries(folder: Path, suffix: str = "") -> list[Path]:
    return [mark.parent for mark in folder.glob(f"{'[0-9a-f]' * 16}{suffix}/{_MARK}")]


def _remove_unless_in_use(path: Path) -> bool:
    try:
        with FileLock(_lock_file(path.parent, path.name), timeout=0):
            _remove(path)
    except Timeout:
        return False
    return True


def _last_use(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except OSError:
        return 0.0


def shrink(folder: Path, limit: int, keep: Path | None = None) -> None:
    """Removes what killed builds left, then the entries unused for longest until the rest fit."""
    for staged in entries(folder, ".*"):
        _remove_unless_in_use(staged)
    sizes = {entry: size_of(entry) for entry in entries(folder)}
    total = sum(sizes.values())
    for entry in sorted(sizes, key=_last_use):
        if (total > limit or limit == 0) and entry != keep and _remove_unless_in_use(entry):
            total -= sizes[entry]
