"""Whether another account could have written a file. Code is loaded only where none could."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path


def _has_private_group(path: Path, status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, and make new files writable for it."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
        # With an access list, the group's bits stand for everyone on that list.
        is_listed = hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    except (KeyError, OSError):
        return False
    # Containers put any user in group 0.
    is_own = group.gr_gid == user.pw_gid != 0 and group.gr_name == user.pw_name
    return is_own and set(group.gr_mem) <= {user.pw_name} and not is_listed


def _is_exposed(path: Path, *, may_be_sticky: bool = False) -> bool:
    if sys.platform == "win32":
        return False
    try:
        status = path.lstat()
    except OSError:
        return False
    if status.st_uid not in (0, os.geteuid()):
        return True
    # In a sticky folder, such as /tmp, nobody can rename what is ours.
    if stat.S_ISLNK(status.st_mode) or (may_be_sticky and status.st_mode & stat.S_ISVTX):
        return False
    by_group = status.st_mode & stat.S_IWGRP and not _has_private_group(path, status)
    return bool(by_group or status.st_mode & stat.S_IWOTH)


def exposed_part(folder: Path) -> Path | None:
    """The folder, or one that leads to it, if another account could replace what is in it."""
    real = Path(os.path.realpath(folder))
    if _is_exposed(real):
        return real
    leading = (*real.parents, folder, *folder.parents)
    return next((path for path in leading if _is_exposed(path, may_be_sticky=True)), None)


def _tree(folder: Path) -> Iterator[Path]:
    yield folder
    yield from folder.rglob("*")


def is_sealed(folder: Path) -> bool:
    """Whether no other account can change it or anything in it."""
    return not any(map(_is_exposed, _tree(folder)))


def seal(folder: Path) -> None:
    """Takes away the write access that a generous umask gave."""
    for path in _tree(folder):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & 0o755)
