"""The docs agree with the code and the recorded results."""

import re
import sys

import pytest

import warpsmith as ws
from support import ROOT, examples_in, run, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_tables_are_current():
    assert run(sys.executable, ROOT / "scripts/update_docs.py", "--check").stdout == ""


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_readmes_example_of_ops_runs(any_device):
    example = examples_in("README.md")[1]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if any_device == "cpu" else {}
    printed = run_python(example, **hidden).stdout
    assert ("fallback" if any_device == "cpu" else "the kernel 'shared'") in printed


def test_the_readmes_example_of_a_kernel_runs(capsys):
    exec(examples_in("README.md")[2], {})
    assert re.search(r"gradients +passed", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("page", "op"),
    [
        ("usage", "linear"),
        ("training", "linear_cross_entropy"),
        ("attention", "scaled_dot_product_attention"),
        ("experts", "moe"),
        ("linear_attention", "gated_delta_rule"),
        ("images", "preprocess"),
        ("workbench", "swiglu"),
    ],
)
def test_the_example_that_opens_a_page_runs_its_op(page, op):
    with ws.record() as calls:
        exec(examples_in(f"docs/{page}.md")[0], {})
    assert any(op in call.op for call in calls)


def test_the_example_of_the_optimizer_runs():
    exec(examples_in("docs/fine_tuning.md")[-1], names := {})
    assert names["optimizer"].grad_norm > 0


def test_the_example_of_a_pipeline_runs():
    exec(examples_in("docs/streaming.md")[0], names := {})
    assert names["pipe"].stats().items == 20
