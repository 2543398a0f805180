"""Built folders, shared between processes. One appears whole, by a rename, or not at all."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import BuildError, UnavailableError


def _is_ours(folder: Path) -> bool:
    """Code is loaded from here, so in a shared place nobody else may be able to write to it."""
    try:
        status = folder.lstat()
    except OSError:
        return True
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def roots() -> list[Path]:
    """WARPSMITH_CACHE_DIR; else the user's cache and, should that be read-only, a temporary one."""
    if chosen := os.environ.get("WARPSMITH_CACHE_DIR"):
        return [Path(os.path.abspath(os.path.expanduser(chosen)))]
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "warpsmith")
    if sys.platform == "win32":
        return [home]
    temporary = Path(tempfile.gettempdir(), f"warpsmith-{os.getuid()}")
    return [home, temporary] if _is_ours(temporary) else [home]


def find(name: str) -> Path | None:
    return next((path for root in roots() if os.path.isdir(path := root / "ready" / name)), None)


def writable_root() -> Path:
    problem = None
    for root in roots():
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in ("ready", "work"):
                (root / folder).mkdir(exist_ok=True)
                tempfile.TemporaryFile(dir=root / folder).close()
            return root
        except OSError as error:
            problem = error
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
    parent.mkdir(exist_ok=True)
    marker = next(parent.glob("*/ended"), None)
    if marker is None:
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
            if replace and ready.exists():
                ready.rename(replaced)
            try:
                staged.rename(ready)
            except OSError:
                if not ready.is_dir():  # else a build under another key has just made the same
                    raise
        say(f"built in {time.monotonic() - start:.0f} s")
        return ready
