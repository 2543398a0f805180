"""The build cache, under real processes that race and die."""

import os
import signal
import subprocess
import sys
import time

import pytest

from support import ROOT, environment
from warpsmith._native import cache
from warpsmith._native.errors import BuildError, UnavailableError

# Imports the cache alone, which spares each process the seconds that PyTorch takes.
BUILDER = f"""
import pathlib, sys, time
sys.path.append({str(ROOT / "python" / "warpsmith")!r})
from _native import cache

def build(work, destination):
    (destination / "first").write_text("half")
    print("building", flush=True)
    time.sleep(float(sys.argv[1]))
    (destination / "second").write_text("whole")

folder = cache.build_once("entry", build, what="it", work_key="key")
print(*sorted(path.name for path in folder.iterdir()))
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "my caché"))


def start_builder(seconds):
    command = [sys.executable, "-c", BUILDER, str(seconds)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment())


def build_entry(build):
    return cache.build_once("entry", build, what="it", work_key="key")


def test_of_eight_processes_one_builds():
    outputs = [
        process.communicate(timeout=120)[0] for process in [start_builder(2) for _ in range(8)]
    ]
    assert sorted(outputs) == ["building\nfirst second\n", *["first second\n"] * 7]


def test_a_killed_build_leaves_nothing_and_blocks_nobody():
    with start_builder(600) as victim:
        assert victim.stdout.readline() == "building\n"
        waiting = start_builder(0)
        time.sleep(0.5)
        assert cache.find("entry") is None
        victim.send_signal(signal.SIGKILL)
    assert waiting.communicate(timeout=120)[0] == "building\nfirst second\n"


def test_a_failed_build_is_not_kept():
    def failing(work, destination):
        (destination / "broken").touch()
        raise BuildError("no")

    with pytest.raises(BuildError):
        build_entry(failing)
    assert cache.find("entry") is None
    folder = build_entry(lambda work, destination: (destination / "good").touch())
    assert os.listdir(folder) == ["good"]


def test_an_unwritable_home_moves_the_cache(tmp_path, monkeypatch):
    # A file in the folder's place stops even root, whom permissions do not.
    (tmp_path / "home").touch()
    monkeypatch.delenv("WARPSMITH_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert build_entry(lambda *_: None).is_relative_to(tmp_path / f"warpsmith-{os.getuid()}")


def test_a_temporary_cache_that_others_can_write_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.delenv("WARPSMITH_CACHE_DIR")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    planted = tmp_path / f"warpsmith-{os.getuid()}"
    (planted / "ready" / "entry").mkdir(parents=True)
    planted.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another account can write"):
        assert cache.find("entry") is None


def test_a_build_that_others_can_write_is_replaced():
    folder = build_entry(lambda work, destination: (destination / "code").write_text("ours"))
    (folder / "code").chmod(0o666)
    (folder / "code").write_text("theirs")
    assert cache.find("entry") is None
    build_entry(lambda work, destination: (destination / "code").write_text("ours"))
    assert (cache.find("entry") / "code").read_text() == "ours"


def test_an_unwritable_chosen_cache_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(UnavailableError, match="Set WARPSMITH_CACHE_DIR"):
        build_entry(lambda *_: None)
