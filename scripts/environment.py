"""Finds or makes the Python environment for the scripts, with the standard library only."""

import importlib.util
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_VENV = ROOT / ".venv"
_ENTERED = "WARPSMITH_SCRIPT_ENVIRONMENT"


def say(message: str) -> None:
    print(f"==> {message}", flush=True)


def checkout_variables(python: str = sys.executable) -> dict[str, str]:
    """This process's variables, changed so that `warpsmith` is the checkout's."""
    first = {"PYTHONPATH": ROOT / "python", "PATH": Path(python).parent}
    joined = {
        name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
        for name, path in first.items()
    }
    return {**os.environ, **joined}


def _requirements(extra: str) -> list[str]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        from pip._vendor import tomli as tomllib
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], *project["optional-dependencies"][extra]]


def _has(python: str, requirements: list[str]) -> bool:
    command = [python, "-m", "pip", "install", "--dry-run", "--no-index", *requirements]
    # The dry run changes nothing, so a system Python need not refuse it.
    variables = {**os.environ, "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    return subprocess.run(command, capture_output=True, env=variables, check=False).returncode == 0


def _make_venv(torch: str) -> None:
    say(f"making an environment in {_VENV}")
    try:
        venv.create(_VENV, with_pip=True, symlinks=True, clear=True)
    except (subprocess.CalledProcessError, SystemExit):
        sys.exit("Python cannot make an environment. On Debian or Ubuntu, install python3-venv.")
    if importlib.util.find_spec("torch") is not None:
        # Unlike --system-site-packages, this also reaches the packages of another venv.
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        packages = next(_VENV.glob("lib/python*/site-packages"))
        (packages / "found.pth").write_text("\n".join(folders) + "\n")
        say(f"it uses the PyTorch of {sys.executable}, if that meets {torch}")


def _prepare(extra: str) -> str:
    requirements = _requirements(extra)
    if _has(sys.executable, requirements):
        return sys.executable
    python = _VENV / "bin" / "python"
    torch = next(entry for entry in requirements if entry.startswith("torch"))
    if not python.exists() or not _has(str(python), ["pip"]):
        _make_venv(torch)
    if not _has(str(python), requirements):
        slow = "" if _has(str(python), [torch]) else " (PyTorch is about 3 GB: a few minutes)"
        say(f"waiting for pip to install {', '.join(requirements)}{slow}")
        if subprocess.run(
            [python, "-m", "pip", "install", "-q", *requirements], check=False
        ).returncode:
            sys.exit("pip failed; its message is above. Run this again to go on from there.")
    return str(python)


def enter(extra: str) -> None:
    """Starts the running script again, in an environment that has the project's `extra`."""
    if os.environ.pop(_ENTERED, None) == extra:
        return
    if sys.version_info < (3, 10):  # noqa: UP036 (any python3 may start the script)
        sys.exit(f"warpsmith needs Python 3.10 or later; this is {sys.version.split()[0]}.")
    say("looking for PyTorch and the other packages")
    python = _prepare(extra)
    os.execve(python, [python, *sys.argv], {**checkout_variables(python), _ENTERED: extra})
