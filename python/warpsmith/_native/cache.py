"""Built folders, shared between processes. One appears whole, by a rename, or not at all."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from . import trust
from .errors import BuildError, UnavailableError

_PARTS = ("ready", "work", "jit")


def _is_trusted(root: Path) -> bool:
    folders = (root, *(root / part for part in _PARTS))
    exposed = next(filter(None, map(trust.exposed_part, folders)), None)
    if exposed is not None:
        warnings.warn(
            f"warpsmith uses a private cache in place of {root}, because another account can write"
            f" to {exposed}. Take that access away, or choose a folder of your own.",
            RuntimeWarning,
            stacklevel=1,
        )
    return exposed is None


def roots(chosen: Path | str | None = None) -> list[Path]:
    """The chosen folder or WARPSMITH_CACHE_DIR; else the user's cache and, should that be
    read-only, a temporary one. Code is loaded from them, so none is one that others can write to.
    """
    for given in filter(None, (chosen, os.environ.get("WARPSMITH_CACHE_DIR"))):
        if _is_trusted(root := Path(os.path.abspath(os.path.expanduser(given)))):
            return [root]
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "warpsmith")
    if sys.platform == "win32":
        return [home]
    temporary = Path(tempfile.gettempdir(), f"warpsmith-{os.geteuid()}")
    return [root for root in (home.absolute(), temporary) if _is_trusted(root)]


def find(name: str) -> Path | None:
    found = (root / "ready" / name for root in roots())
    return next((path for path in found if os.path.isdir(path) and trust.is_sealed(path)), None)


def writable_root(chosen: Path | None = None, parts: Sequence[str] = _PARTS) -> Path:
    problem: object = "other accounts can write to each place that was tried"
    for root in roots(chosen):
        try:
            for folder in (*reversed(root.parents), root):
                if not folder.is_dir():
                    folder.mkdir(mode=0o700 if folder == root else 0o755, exist_ok=True)
            for part in parts:
                (root / part).mkdir(mode=0o755, exist_ok=True)
                tempfile.TemporaryFile(dir=root / part).close()
        except OSError as error:
            problem = error
            continue
        if _is_trusted(root):  # someone else may have made it first
            return root
    raise UnavailableError(
        f"The cache folder cannot be written ({problem}). Set WARPSMITH_CACHE_DIR to one that can."
    )


def say(message: str) -> None:
    print(f"warpsmith: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def taking_turns(lock_file: Path, what: str) -> Iterator[None]:
    """The lock is the operating system's, so it ends with its process."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        say(f"waiting for another process to build {what}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _work_folder(parent: Path) -> Iterator[Path]:
    """The folder of the last build, for its objects, unless that build never ended.

    A killed build's compilers may still be writing there, so the next one starts elsewhere.
    """
    parent.mkdir(mode=0o700, exist_ok=True)
    marker = None if trust.exposed_part(parent) else next(parent.glob("*/ended"), None)
    if marker is None:
        parent.chmod(0o700)
        for abandoned in parent.iterdir():
            shutil.rmtree(abandoned, ignore_errors=True)
        marker = Path(tempfile.mkdtemp(dir=parent), "ended")
    marker.unlink(missing_ok=True)
    try:
        yield marker.parent
    except BuildError:
        marker.touch()
        raise
    marker.touch()


def build_once(
    name: str,
    build: Callable[[Path, Path], object],
    *,
    what: str,
    work_key: str,
    replace: bool = False,
) -> Path:
    """The folder `name`, made by `build(work, destination)` unless it exists and is to be kept.

    Builds with one `work_key` share a work folder and take turns.
    """
    if not replace and (found := find(name)):
        return found
    root = writable_root()
    ready = root / "ready" / name
    with taking_turns(root / "work" / f"{work_key}.lock", what):
        replace = replace or (ready.is_dir() and not trust.is_sealed(ready))
        if ready.is_dir() and not replace:
            return ready
        say(f"building {what}")
        start = time.monotonic()
        with _work_folder(root / "work" / work_key) as work:
            staged, replaced = work / "staged", work / "replaced"
            for leftover in (staged, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            staged.mkdir()
            build(work / "build", staged)
            trust.seal(staged)
            if replace and ready.exists():
                ready.rename(replaced)
            try:
                staged.rename(ready)
            except OSError:
                if not ready.is_dir():  # else a build under another key has just made the same
                    raise
        say(f"built in {time.monotonic() - start:.0f} s")
        return ready
