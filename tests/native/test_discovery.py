"""Pairing nvcc with a host compiler, on folder trees made for the purpose."""

import re

import pytest

import warpsmith as ws
from support import program
from warpsmith._native import msvc, toolchain
from warpsmith._native.errors import UnavailableError
from warpsmith._native.host_limits import read_limits

HOST_CONFIG = """
#if (__GRCO_CLANG_COMPILER__ == 1) && ((__clang_major__ < 16) || (__clang_major__ > 30))
#error -- unsupported Grace clang version!
#if __GNUC__ > 13

#error -- unsupported GNU version!
#if (__clang_major__ >= 20) || (__clang_major__ < 3)
#error -- unsupported clang version!
#if _MSC_VER < 1920 || _MSC_VER >= 1950

#error -- unsupported Microsoft Visual Studio version!
#if _MSC_VER >= 1800
#define something_else
"""


@pytest.fixture
def pip_nvcc(tmp_path, monkeypatch):
    """A machine whose only tool is an nvcc from pip, which accepts anything that it is given."""
    for name in toolchain.OVERRIDES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr("sys.path", [str(tmp_path / "sité")])
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path / "bin"))
    toolkit = tmp_path / "sité/nvidia/cu13"
    (toolkit / "include/crt").mkdir(parents=True)
    (toolkit / "include/crt/host_config.h").write_text(HOST_CONFIG)
    program(toolkit / "bin/nvcc.exe", "echo release 13.0")
    return program(toolkit / "bin/nvcc", "echo release 13.0")


def test_the_limits_are_read_from_the_refusals(pip_nvcc):
    assert read_limits([pip_nvcc.parent.parent / "include"]) == (13, 19, 1920, 1949)


@pytest.mark.binding
def test_the_limits_of_this_toolkit():
    limits = read_limits(toolchain.find_cuda_compiler().toolkit.includes)
    assert 14 <= limits.gcc < 30 and 19 <= limits.clang < 40
    assert 1900 < limits.oldest_msvc < limits.newest_msvc < 2100


def test_the_newest_host_compiler_within_the_limit(pip_nvcc, tmp_path, monkeypatch):
    program(tmp_path / "bin/c++", "echo 'c++ (GCC) 14.1.0'")
    with pytest.raises(UnavailableError, match=r"14\.1\.0 .* is newer than 13"):
        toolchain.find_cuda_compiler()
    program(tmp_path / "bin/clang++", "echo clang version 19.1.0")
    assert toolchain.find_cuda_compiler().host.version == "19.1.0"
    for major in (9, 12, 14):
        program(tmp_path / f"bin/g++-{major}", f"echo 'g++ (GCC) {major}.2.0'")
    compiler = toolchain.find_cuda_compiler()
    assert (compiler.nvcc.path, compiler.host.version) == (str(pip_nvcc), "12.2.0")

    monkeypatch.setenv("CUDAHOSTCXX", "g++-9")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    program(tmp_path / "home/bin/nvcc", "echo release 12.9")
    report = str(ws.status())
    assert (
        re.search(r"nvcc +12\.9 .*\nnvcc's host +9\.2\.0", report) and "CUDAHOSTCXX=g++-9" in report
    )


class TestOnAWindowsFolderTree:
    @pytest.fixture
    def install(self, pip_nvcc, tmp_path, monkeypatch):
        editions = [tmp_path / "Program Files" / name for name in ("Community", "Build Tools")]
        listing = "".join(f"echo '{edition}'\n" for edition in editions)
        program(tmp_path / "x86/Microsoft Visual Studio/Installer/vswhere.exe", listing)
        monkeypatch.setenv("PROGRAMFILES(X86)", str(tmp_path / "x86"))
        monkeypatch.setattr(toolchain, "WINDOWS", True)

        def cmd(line):
            script, version = re.match(r'"(.*vcvarsall.bat)" x64 -vcvars_ver=(\S+)', line).groups()
            return 0, f"INCLUDE={script}=a\r\nVCToolsVersion={version}\r\n=C:=C:\r\n"

        def install(*versions):
            for place, version in enumerate(versions):
                program(editions[place % 2] / f"VC/Tools/MSVC/{version}/bin/Hostx64/x64/cl.exe", "")
            (editions[0] / "VC/Tools/MSVC/14.49.1").mkdir(parents=True)  # half removed

        monkeypatch.setattr(msvc, "_run_in_cmd", cmd)
        return install

    def test_the_newest_supported_toolset_is_entered(self, install):
        install("14.51.2", "14.44.35207", "14.29.30133", "14.16.27023")
        compiler = toolchain.find_cuda_compiler()
        assert compiler.host.version == compiler.environment["VCTOOLSVERSION"] == "14.44.35207"
        assert compiler.environment["INCLUDE"].endswith(
            "Build Tools/VC/Auxiliary/Build/vcvarsall.bat=a"
        )
        assert compiler.flags == ("--use-local-env",)

    def test_an_unsupported_one_is_the_last_resort(self, install):
        install("14.60.1", "14.51.2", "14.16.27023")
        with pytest.warns(RuntimeWarning, match="supports MSVC 1920 to 1949, .* 1951"):
            compiler = toolchain.find_cuda_compiler()
        assert (
            compiler.host.version == "14.51.2" and "-allow-unsupported-compiler" in compiler.command
        )

    def test_a_variable_chooses(self, install, monkeypatch):
        install("14.44.35207", "14.29.30133")
        monkeypatch.setenv("WARPSMITH_MSVC_VERSION", "14.29")
        assert toolchain.find_cuda_compiler().host.version == "14.29.30133"
        monkeypatch.setenv("WARPSMITH_MSVC_VERSION", "14.2")
        with pytest.raises(UnavailableError, match=r"is 14\.2; wanted one of .*14\.44"):
            toolchain.find_cuda_compiler()

    def test_no_toolset_or_a_broken_one(self, install, monkeypatch):
        with pytest.raises(UnavailableError, match="Desktop development"):
            toolchain.find_cuda_compiler()
        install("14.44.35207")
        monkeypatch.setattr(msvc, "_run_in_cmd", lambda _: (0, "PATH=unchanged"))
        with pytest.raises(UnavailableError, match=r"could not enter toolset 14\.44"):
            toolchain.find_cuda_compiler()
