"""The cache of users' own code, under real processes that race and die."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from support import ROOT, environment
from warpsmith._native import store
from warpsmith.cli import main

KEY = "ab" * 8
BUILDER = f"""
import sys, time
sys.path.append({str(ROOT / "python" / "warpsmith")!r})
from _native import store

def build(staged, final):
    (staged / "code").write_text("half")
    print("building", flush=True)
    time.sleep(float(sys.argv[1]))
    (staged / "code").write_text("whole")
    return []

print(store.obtain({KEY!r}, build, lambda entry: (entry / "code").read_text(), "it"))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "my caché"))
    return tmp_path / "my caché" / "jit"


def start_builder(seconds):
    command = [sys.executable, "-c", BUILDER, str(seconds)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment())


def was_built(key=KEY, size=10, reads=(), meanwhile=lambda: None):
    builds = []

    def build(staged, _):
        (staged / "code").write_bytes(bytes(size))
        builds.append(meanwhile())
        return reads

    assert store.obtain(key, build, lambda entry: (entry / "code").read_bytes(), "it") == bytes(
        size
    )
    return bool(builds)


def test_of_eight_processes_one_builds():
    outputs = [
        builder.communicate(timeout=120)[0] for builder in [start_builder(2) for _ in range(8)]
    ]
    assert sorted(outputs) == ["building\nwhole\n", *["whole\n"] * 7]


def test_a_killed_build_blocks_nobody_and_is_swept_up(folder):
    with start_builder(600) as victim:
        assert victim.stdout.readline() == "building\n"
        waiting = start_builder(0)
        assert main(["cache", "--clear"]) == 0
        assert len(list(folder.glob("*/code"))) == 1  # a running build is left alone
        victim.send_signal(signal.SIGKILL)
    assert waiting.communicate(timeout=120)[0] == "building\nwhole\n"
    assert sorted(path.name for path in folder.iterdir()) == [KEY, "locks"]


@pytest.mark.parametrize("file", ["code", "manifest.json"])
@pytest.mark.parametrize("contents", [None, b"", b"{}", b"[1]", b"\xff" * 10])
def test_a_damaged_entry_is_rebuilt(folder, file, contents):
    assert was_built() and not was_built()
    (folder / KEY / file).unlink()
    if contents is not None:
        (folder / KEY / file).write_bytes(contents)
    assert was_built() and not was_built()


def test_a_header_saved_during_the_build_is_read_again(tmp_path):
    header = tmp_path / "header.h"

    def save():
        time.sleep(0.05)
        header.write_text("new")

    assert was_built(reads=[header], meanwhile=save)
    assert was_built(reads=[header]) and not was_built(reads=[header])


def test_the_entries_unused_for_longest_make_room(folder, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_SIZE", "35K")
    keys = [digit * 16 for digit in "1234"]
    for age, key in enumerate(keys[:3]):
        was_built(key, 10_000)
        os.utime(folder / key, (age, age))
    assert not was_built(keys[0], 10_000)
    was_built(keys[3], 10_000)
    assert sorted(entry.name[0] for entry in store.entries(folder)) == ["1", "3", "4"]
    assert was_built(size=99_000) and not was_built(size=99_000)  # the newest always stays


def test_other_peoples_files_are_left_alone(folder, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_SIZE", "1")
    names = ["1" * 16, "2" * 16 + ".txt", "3" * 16 + "/manifest.json", "4" * 16 + ".old/data"]
    files = [place / name for place in (folder, folder.parent) for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("theirs")
    assert was_built() and main(["cache", "--clear"]) == 0
    assert {file.read_text() for file in files} == {"theirs"} and not (folder / KEY).exists()


@pytest.mark.parametrize("part", ["..", ".", "../.."])
@pytest.mark.parametrize("mode", [0o777, 0o757])
def test_a_cache_that_others_can_write_gives_way(part, mode, folder, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    assert was_built()
    (folder / part).chmod(mode)
    with pytest.warns(RuntimeWarning, match="uses a private cache in place of .*my caché"):
        assert was_built() and not was_built()
    assert (home / "warpsmith" / "jit" / KEY).is_dir()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize(("owner", "group", "mode"), [(4321, 0, 0o755), (0, 4321, 0o2775)])
def test_so_does_a_strangers_or_a_groups(owner, group, mode, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert was_built()
    os.chown(folder.parent, owner, group)
    folder.parent.chmod(mode)
    with pytest.warns(RuntimeWarning, match="another account can write"):
        assert was_built()


def test_an_entry_is_private_under_any_umask_or_else_rebuilt(folder):
    umask = os.umask(0)
    try:
        assert was_built() and not was_built()
    finally:
        os.umask(umask)
    (folder / KEY / "code").chmod(0o666)
    assert was_built() and not was_built()


def test_the_command(folder, capsys, monkeypatch):
    was_built(size=5000)
    (folder.parent / "ready").mkdir()
    (folder.parent / "ready" / "library").write_text("ours")
    for flags, entries in (([], 1), (["--clear"], 0)):
        assert main(["cache", "--json", *flags]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["jit_entries"], report["jit_bytes"] // 5000, report["native_bytes"]) == (
            entries,
            entries,
            4,
        )
    monkeypatch.setenv("WARPSMITH_CACHE_SIZE", "lots")
    assert main(["cache"]) == 1
    assert "wanted a size such as 500M" in capsys.readouterr().err
