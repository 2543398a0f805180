import re

import pytest
import torch

import warpsmith as ws
from support import ROOT, Example, each_op
from warpsmith.ops import decoding, mixing
from warpsmith.specs import FAMILIES


def variants_in(folder):
    headers = "".join(path.read_text() for path in (ROOT / "csrc/kernels" / folder).glob("*.h"))
    return [
        re.findall(r'"(\w+)"', names)
        for names in re.findall(r"k\w*Variants\{(.*?)\};", headers, re.DOTALL)
    ]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_variants_are_those_of_the_library(family):
    lists = variants_in(family.name)
    if family.name == "projection":  # its op also leads to the tiled kernels, and to matmul's fp8
        tiled = next(x for x in variants_in("quantized") if "wgmma" in x)
        lists = [[*lists[0], *tiled, *(f"fp8_{name}" for name in tiled)]]
    if family.name == "experts":  # `moe` leads to both kinds of product
        named = {names[0]: names for names in lists}
        lists = [named["loop"] + named["streaming"], named["warp"]]
    found = [list(ws.variants(spec.function)) for spec in family.specs]
    if family.name == "attention":  # generate's private op has no spec
        found.append(list(decoding.ATTEND.variants))
        found.remove([*(paged := ["decoding", "block_decoding"]), *found[-1]])  # it leads to both
        found.append(paged)
    if family.name == "linear_attention":  # nor has the engine's
        found.append(list(mixing.MIX.variants))
    assert all(names in found for names in lists)
    # An op may leave out those that never fit it.
    assert all(any([n for n in names if n in own] == own for names in lists) for own in found)


def test_an_op_is_named_in_any_way():
    assert ws.variants("sum") == ws.variants(ws.sum) == ws.variants(torch.ops.warpsmith.sum)
    assert str(ws.variants("sum")).startswith("atomic      one atomic an element\n")
    with pytest.raises(ValueError, match="'sun' is not a warpsmith op; wanted one of add"):
        ws.variants("sun")


def test_explain_gives_the_reason_for_a_fallback():
    found = ws.explain(ws.silu_mul, torch.ones(4, 8), torch.ones(8).expand(4, 8))
    assert (found.native, found["variant"], found.grid) == (False, None, None)
    assert found.bytes == 4 * (32 + 8 + 32)
    assert "not a CUDA GPU" in str(found)


def test_explain_checks_arguments(any_device):
    with pytest.raises(IndexError, match="`dim` is 3"):
        ws.explain("softmax", torch.ones(2, device=any_device), 3)


@pytest.mark.gpu
@each_op
def test_explain_names_what_runs(spec):
    example = Example(spec, "cuda")
    with ws.record() as calls:
        found = ws.explain(spec.name, **example.keywords)
        example.ours(*example.inputs)
    assert calls == [(spec.name, found.variant, None)]
    assert found.grid > 0
    assert 16 <= found.registers <= 255
    assert 0 < found.occupancy <= 1
    assert f"limited by {found.limited_by}" in str(found)


@pytest.mark.gpu
def test_explain_gives_the_launch():
    found = ws.explain(ws.silu, torch.empty(2**20, dtype=torch.bfloat16, device="cuda"))
    assert (found.grid * found.block, found.bytes) == (2**20 // 8, 2**22)
    assert (found.occupancy, found.limited_by) == (1, "threads")
    wide = ws.explain(ws.softmax, torch.empty(999, 15_000, device="cuda"), variant="shared")
    assert wide.shared_memory >= 60_000
    assert wide.limited_by == "shared memory"


@pytest.mark.gpu
def test_explain_launches_nothing():
    x = torch.ones(64, device="cuda")
    torch.cuda.synchronize()
    freed = torch.full((64,), 7.0, device="cuda")
    address = freed.data_ptr()
    del freed
    ws.explain(ws.silu, x)
    reused = torch.empty(64, device="cuda")
    assert reused.data_ptr() == address
    assert (reused == 7).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@each_op
def test_the_profiler_shows_an_op_by_name(spec):
    example = Example(spec, "cuda")
    with torch.profiler.profile() as profile:
        example.ours(*example.inputs)
        torch.cuda.synchronize()
    assert f"warpsmith::{spec.name}" in {event.name for event in profile.events()}
