"""What several test files share."""

import contextlib
import ctypes
import gc
import importlib.metadata
import math
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

import warpsmith as ws
from warpsmith._native import loader
from warpsmith.specs import FAMILIES, SPECS
from warpsmith.testing import random_tensor

ROOT = Path(__file__).resolve().parent.parent

# The image ops take other arguments and dtypes. tests/image holds them to the same promises.
IMAGE_SPECS = {spec.name: spec for spec in FAMILIES["image"].specs}
TENSOR_SPECS = {name: spec for name, spec in SPECS.items() if name not in IMAGE_SPECS}

each_op = pytest.mark.parametrize("spec", TENSOR_SPECS.values(), ids=TENSOR_SPECS)
each_differentiable_op = pytest.mark.parametrize(
    "spec", [spec for spec in SPECS.values() if spec.differentiable], ids=lambda spec: spec.name
)
# Those whose tensors may all have any one shape. The other families' files test their sizes.
each_op_of_any_shape = pytest.mark.parametrize(
    "spec",
    [
        spec
        for name in ("elementwise", "reduction", "softmax", "transpose")
        for spec in FAMILIES[name].specs
    ],
    ids=lambda spec: spec.name,
)
each_float = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["f32", "f16", "bf16"]
)


def gpu_facts():
    """As selection sees them, and so of the imitated GPU if there is one."""
    return loader.load().device_facts(torch.cuda.current_device())


def on_hopper():
    return gpu_facts()["has_hopper_kernels"]


def variants_may_not_fit():
    """Turing's 64 KiB of shared memory refuse some calls of a forced variant."""
    return gpu_facts()["shared_memory_per_block"] < 99 << 10


@contextlib.contextmanager
def where_it_fits():
    try:
        yield
    except ws.UnsupportedError as refusal:
        if not (variants_may_not_fit() and "does not fit" in str(refusal)):
            raise


def has_mma(dtype):
    return dtype == torch.float16 or gpu_facts()["compute_capability"] >= 80


def typical_sample(spec):
    """The op's first sample that is a matrix or more, with no trivial dimension."""
    return next(
        sample
        for sample in spec.samples
        if len(sample.shapes[0]) > 1
        and min(sample.shapes[0]) > 4
        and math.prod(sample.shapes[0]) > 99
    )


def joined(result):
    """Several results as one tensor."""
    return result if isinstance(result, torch.Tensor) else torch.cat([x.flatten() for x in result])


class Example:
    """A typical call: `ours(*inputs)` should equal `reference(*inputs)`.

    `tensors` are all of the op's, and `inputs` leave out its constants.
    """

    def __init__(self, spec, device, dtype=torch.float32, requires_grad=False):
        self.spec = spec
        self.sample = typical_sample(spec)
        scale = spec.input_scale / 3
        drawn = [random_tensor(shape, dtype, device, scale=scale) for shape in self.sample.shapes]
        self.tensors = self.sample.suited(spec.suited(drawn))
        self.inputs = spec.variables(self.tensors)
        for tensor in self.inputs:
            tensor.requires_grad_(requires_grad and spec.differentiable)
        self.keywords = spec.keywords(self.sample, self.tensors)

    def _with_constants(self, inputs):
        given = iter(inputs)
        named = zip(self.spec.op.tensor_names, self.tensors, strict=False)
        return [x if name in self.spec.constants else next(given) for name, x in named]

    def ours(self, *inputs, variant=None):
        return joined(self.spec.ours(self.sample, variant)(*self._with_constants(inputs)))

    def reference(self, *inputs):
        return joined(self.spec.reference(self.sample)(*self._with_constants(inputs)))

    def assert_matches(self, transform):
        """`transform(function)` gives the same with our op as with PyTorch's."""
        assert_close(transform(self.ours), transform(self.reference))


@st.composite
def strided(draw, shape, dtype, device, scale=3):
    """Dimensions in any order, each padded, stepped or repeated, from any offset."""
    strides, stride = [0] * len(shape), 1
    for dim in draw(
        st.one_of(st.just(range(len(shape))[::-1]), st.permutations(range(len(shape))))
    ):
        step, padding = draw(st.sampled_from([(1, 0)] * 5 + [(1, 1), (1, 8), (2, 0), (0, 0)]))
        strides[dim] = stride * step
        stride *= max(shape[dim] * step + padding, 1)
    offset = draw(st.sampled_from([0, 0, 1, 4, 8]))
    storage = (scale * torch.randn(offset + stride, device=device)).to(dtype)
    return storage.as_strided(shape, strides, offset)


def drawing(device):
    """Hypothesis' settings: seeded and quick."""
    return settings(
        max_examples=120 if device == "cuda" else 15,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )


def assert_close(actual, expected):
    """For tests of plumbing. The harness holds the numbers to far less."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def gradients(output, inputs, **options):
    weights = torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape)
    return torch.autograd.grad(output, inputs, weights.to(output.dtype), **options)


def environment(**changes):
    """This one, able to import the checkout. A value of None removes a variable."""
    folders = filter(None, (str(ROOT / "python"), os.environ.get("PYTHONPATH")))
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, code=0, cwd=None, **env):
    finished = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=environment(**env),
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert finished.returncode == code, f"{finished.stdout[-3000:]}\n{finished.stderr[-3000:]}"
    return finished


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_python(source, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), **options)


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def peak_bytes(work):
    """How far it raises this process's resident memory. Linux lets the peak be reset."""

    def read(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before


def _cuda_tool(name):
    """From the toolkit, or else from its package."""
    if found := shutil.which(name):
        return found
    return next(
        f.locate() for f in importlib.metadata.files(f"nvidia-cuda-{name}") if f.name == name
    )


def cuobjdump(file, *options):
    folder = str(_cuda_tool("nvdisasm")).removesuffix("nvdisasm")
    return run(_cuda_tool("cuobjdump"), *options, file, NVDISASM_PATH=folder).stdout
