"""Includes and imports point one way."""

import ast
import collections
import re

import pytest

from support import ROOT, run_python
from warpsmith._native import sources

CSRC = ROOT / "csrc"
PACKAGE = ROOT / "python" / "warpsmith"
MAY_INCLUDE = {
    "core": {"core"},
    "device": {"core", "device"},
    "kernels": {"core", "device", "kernels"},
    "jit": {"core", "device"},
    "bindings": {"core", "kernels", "bindings"},
    "verify": {"core", "kernels", "verify"},
}
# Each may import those before it.
PYTHON_LAYERS = [
    "_native",
    "errors",
    "_backend",
    "_observe",
    "_arrays",
    "_nested",
    "_capture",
    "_replay",
    "ops",
    "specs",
    "image",
    "nn",
    "optim",
    "quantization",
    "models",
    "engine",
    "introspection",
    "memory",
    "pipeline",
    "testing",
    "bench",
    "jit",
    "profile",
    "cli",
]


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_includes(layer):
    files = sources.source_files(CSRC, layer)
    assert files
    for path in files:
        text = path.read_text()
        assert set(re.findall(r'#include "(\w+)', text)) <= MAY_INCLUDE[layer], path
        assert layer == "bindings" or not re.search(r"#include <(torch|ATen|c10|pybind11)", text), (
            path
        )
        assert path.suffix in (".cu", ".cuh") or '.cuh"' not in text, path
        assert path.parent.name == "ptx" or not re.search(r"\basm\b", text), path
        assert "__global__" not in text or "namespace warpsmith" in text, path


def test_no_two_files_of_the_binding_define_one_name():
    """They are compiled together, in groups that depend on the machine."""
    definition = r"^\w[\w:<>&*, ]*? (\w+)(?:\(| =| :| \{|$)"
    names = collections.Counter(
        name
        for path in CSRC.glob("bindings/*.cpp")
        for private in re.findall(
            r"^namespace \{$(.*?)^\}  // namespace$", path.read_text(), re.S | re.M
        )
        for name in set(re.findall(definition, private, re.M))
    )
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def imported_layers(path):
    package = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level > len(package):
            yield from (
                [node.module.split(".")[0]] if node.module else (name.name for name in node.names)
            )


@pytest.mark.parametrize("layer", PYTHON_LAYERS)
def test_imports(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert files
    allowed = {"__version__", *PYTHON_LAYERS[: PYTHON_LAYERS.index(layer)]}
    for path in files:
        assert set(imported_layers(path)) <= allowed, path


def test_importing_the_package_loads_no_spec():
    listing = "import sys, warpsmith; print([x for x in sys.modules if 'warpsmith.specs' in x])"
    assert run_python(listing).stdout == "[]\n"
