"""Visual Studio's C++ toolsets: listing them, choosing one for nvcc, and entering it."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from .errors import UnavailableError
from .host_limits import HostLimits
from .tools import Tool, ask

_COMPILER = "bin/Hostx64/x64/cl.exe"


class Toolset(NamedTuple):
    compiler: Tool  # whose version is the toolset's, such as 14.44.35207
    installation: Path

    @property
    def msc_ver(self) -> int:
        """Toolset 14.44 is compiler 19.44."""
        major, minor = self.compiler.release[:2]
        return (major + 5) * 100 + minor

    def suits(self, limits: HostLimits) -> bool:
        return limits.oldest_msvc <= self.msc_ver <= limits.newest_msvc


def _installations() -> list[Path]:
    programs = os.environ.get("PROGRAMFILES(X86)", r"C:\Program Files (x86)")
    usual = Path(programs, "Microsoft Visual Studio", "Installer", "vswhere.exe")
    vswhere = os.environ.get("WARPSMITH_VSWHERE") or shutil.which("vswhere") or str(usual)
    # Without -products it leaves out the Build Tools.
    listed = ask(vswhere, "-products", "*", "-prerelease", "-property", "installationPath")
    return [Path(line.strip()) for line in listed.stdout.splitlines() if line.strip()]


def toolsets() -> list[Toolset]:
    """Those of every installation, newest first."""
    found = [
        Toolset(Tool(str(folder / _COMPILER), folder.name), installation)
        for installation in _installations()
        for folder in (installation / "VC/Tools/MSVC").glob("*")
        if re.fullmatch(r"\d+(\.\d+)+", folder.name) and (folder / _COMPILER).is_file()
    ]
    return sorted(found, key=lambda toolset: toolset.compiler.release, reverse=True)


def choose(limits: HostLimits) -> Toolset:
    """The newest that nvcc supports or, failing that, the nearest to being so."""
    installed = toolsets()
    if not installed:
        raise UnavailableError(
            'No MSVC toolset was found. Install Visual Studio\'s "Desktop development with C++".'
        )
    candidates = installed
    if version := os.environ.get("WARPSMITH_MSVC_VERSION"):
        candidates = [t for t in installed if f"{t.compiler.version}.".startswith(f"{version}.")]
    elif compiler := os.environ.get("CUDAHOSTCXX"):
        candidates = [t for t in installed if Path(t.compiler.path) == Path(compiler)]
    if not candidates:
        variable = "WARPSMITH_MSVC_VERSION" if version else "CUDAHOSTCXX"
        raise UnavailableError(
            f"{variable} is {os.environ[variable]}; wanted one of the installed toolsets: "
            + ", ".join(str(toolset.compiler) for toolset in installed)
        )
    supported = [toolset for toolset in candidates if toolset.suits(limits)]
    too_new = [toolset for toolset in candidates if toolset.msc_ver > limits.newest_msvc]
    return (supported or too_new[::-1] or candidates)[0]


def _run_in_cmd(command_line: str) -> tuple[int, str]:
    # As one string, since cmd.exe has its own rules for quotes. /u makes `set` print UTF-16.
    finished = subprocess.run(f'cmd /u /s /c "{command_line}"', capture_output=True, check=False)
    return finished.returncode, finished.stdout.decode("utf-16le", errors="replace")


def enter(toolset: Toolset) -> dict[str, str]:
    """The variables that vcvarsall.bat sets for the toolset."""
    script = toolset.installation / "VC/Auxiliary/Build/vcvarsall.bat"
    code, printed = _run_in_cmd(
        f'"{script}" x64 -vcvars_ver={toolset.compiler.version} >nul && set'
    )
    pairs = (line.partition("=") for line in printed.splitlines())
    variables = {name.upper(): value for name, equals, value in pairs if name and equals}
    # The script can report an error and still exit with 0.
    if code != 0 or variables.get("VCTOOLSVERSION") != toolset.compiler.version:
        raise UnavailableError(
            f"{script} could not enter toolset {toolset.compiler.version}. "
            "Run it with `x64` in a prompt to see why, or repair Visual Studio."
        )
    return {name: value for name, value in variables.items() if os.environ.get(name) != value}
