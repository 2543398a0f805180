#!/usr/bin/env python3
"""Fills the docs' tables and draws their plots, from benchmarks/results and the ops' specs.

A table stands between `<!-- table: NAME [ARGUMENT] -->` and `<!-- end -->`.
"""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from environment import ROOT

sys.path.insert(0, str(ROOT / "python"))

from warpsmith.bench import report
from warpsmith.bench.runner import OURS, Row
from warpsmith.bench.suite import Results
from warpsmith.bench.transfers import tables as transfer_tables
from warpsmith.specs import FAMILIES
from warpsmith.specs.attention import LENGTHS

Counters = dict[str, Any]

_RESULTS = ROOT / "benchmarks" / "results"
_RECORDED = [family for family in FAMILIES if (_RESULTS / f"{family}.json").exists()]
_BLOCK = re.compile(r"(<!-- table: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _ratio(numerator: str, denominator: str) -> Callable[[Counters, Row], str]:
    return lambda c, _: f"{c[numerator] / c[denominator]:.1f}" if c[denominator] else ""


def _conflicts(counters: Counters, _: Row) -> str:
    wavefronts = counters["shared_load_wavefronts"]
    if not counters["shared_loads"]:
        return ""
    ways = int(wavefronts / (wavefronts - counters["shared_load_conflicts"]))
    return f"{ways}-way" if ways > 1 else "none"


def _times_the_input(size: float, row: Row) -> str:
    """For an op whose input is half its traffic."""
    return f"{size / (row['bytes'] / 2):.0f}"


# The columns that a ladder's table may ask for.
_FIGURES: dict[str, tuple[str, Callable[[Counters, Row], str]]] = {
    "grid": ("Blocks × threads", lambda c, _: f"{c['grid']:,} × {c['block']}"),
    "occupancy": ("Achieved occupancy", lambda c, _: f"{c['occupancy_percent']:.0f}%"),
    "instructions": ("Warp instructions", lambda c, _: f"{c['warp_instructions'] / 1e6:,.0f} M"),
    "loads": ("Sectors a load", _ratio("load_sectors", "load_requests")),
    "stores": ("Sectors written", lambda c, _: f"{c['store_sectors'] / 1e6:,.1f} M"),
    "atomics": ("Atomics", lambda c, _: f"{c['atomic_sectors']:,.0f}"),
    "reads": ("Reads of a row", lambda c, row: _times_the_input(32 * c["load_sectors"], row)),
    "dram": ("From DRAM", lambda c, row: _times_the_input(c["dram_bytes_read"], row)),
    "requests": ("Global loads", lambda c, _: f"{c['load_requests'] / 1e6:,.1f} M"),
    "shared": ("Shared loads", lambda c, _: f"{c['shared_loads'] / 1e6:,.1f} M"),
    "fma": ("Multiply-add units busy", lambda c, _: f"{c['multiply_add_percent']:.0f}%"),
    "tensor": ("Tensor cores busy", lambda c, _: f"{c['tensor_core_percent']:.0f}%"),
    "conflicts": ("Bank conflicts", _conflicts),
}


@cache
def _results(family: str) -> Results:
    return json.loads((_RESULTS / f"{family}.json").read_text())


def _rows(family: str, section: str) -> list[Row]:
    return [row for row in _results(family)["rows"] if row["section"] == section]


def _ceilings(family: str) -> tuple[float, report.Ceilings]:
    return _results(family)["ceiling_gb_per_s"], _results(family).get("ceiling_teraflops")


def _markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    cells = [header, ["---"] * len(header), *lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def machines() -> str:
    keys = ("gpu", "ceiling_gb_per_s", "driver", "torch", "csrc_hash", "date")
    header = ["Family", "GPU", "Ceiling, GB/s", "Driver", "PyTorch", "Hash of `csrc/`", "Date"]
    return _markdown(
        header, [[name, *(str(_results(name)[k]) for k in keys)] for name in _RECORDED]
    )


def peers(*families: str) -> str:
    """Families with the same columns share a table."""
    lines: dict[tuple[str, ...], list[Sequence[str]]] = {}
    for name in families:
        for table in report.peer_tables("", _rows(name, "cases"), *_ceilings(name)):
            lines.setdefault(tuple(table.header), []).extend(table.lines)
    return "\n".join(_markdown(*table) for table in lines.items())


def headline(*cases: str) -> str:
    """Each of `cases` is the start of a case's name, with commas for its spaces."""
    rows = [row for name in _RECORDED for row in _rows(name, "cases")]
    lines = []
    for case in cases:
        row = next(row for row in rows if row["case"].startswith(case.replace(",", " ")))
        times = [row["microseconds"].get(name) for name in (OURS, "eager", "compile")]
        lines.append([row["case"], *map(report.format_time, times), f"{row['ratio']:.2f}×"])
    gpu = " or ".join(sorted({_results(row["family"])["gpu"].split()[1] for row in rows}))
    return _markdown(
        [f"µs on an {gpu}", "warpsmith", "Eager", "`torch.compile`", "Speed-up"], lines
    )


def _counters_of(launches: Sequence[Counters]) -> Counters:
    """The longest kernel's, with the traffic of all."""
    longest = max(launches, key=lambda launch: launch["nanoseconds"])
    traffic = ("dram_bytes_read", "load_requests", "load_sectors")
    return longest | {key: sum(launch[key] for launch in launches) for key in traffic}


def ladder(family: str, index: str, steps: str, *figures: str) -> str:
    row = _rows(family, "ladder")[int(index)]
    table = report.ladder_table(row, *_ceilings(family))
    timed = {step: cells for step, *cells in table.lines}
    lines = []
    for step in steps.split(","):
        counted = [_FIGURES[f][1](_counters_of(row["launched"][step]), row) for f in figures]
        lines.append([f"`{step}`", *timed[step], *counted])
    lines.append(["PyTorch eager", *timed["eager"], *[""] * len(figures)])
    header = [*table.header, *(_FIGURES[figure][0] for figure in figures)]
    return f"{row['case']}:\n\n{_markdown(header, lines)}"


def ops() -> str:
    lines = []
    for spec in (spec for family in FAMILIES.values() for spec in family.specs):
        signature = inspect.signature(spec.function)
        shown = [
            parameter.replace(annotation=inspect.Parameter.empty)
            for parameter in signature.parameters.values()
            if parameter.name != "variant"
        ]
        summary = " ".join((inspect.getdoc(spec.function) or "").partition("\n\n")[0].split())
        prefix = "image." if spec in FAMILIES["image"].specs else ""
        lines.append([f"`{prefix}{spec.name}{inspect.Signature(shown)}`", summary])
    return _markdown(["Op", "Meaning"], lines)


def variants(family: str) -> str:
    described = FAMILIES[family].specs[0].op.variants
    return _markdown(["Variant", "What it adds"], [[f"`{k}`", v] for k, v in described.items()])


def workbench(name: str, *cases: str) -> str:
    """Of the rows whose case begins with one of `cases`, if any are given."""
    results = _results(name)

    def measured(row: Row) -> str:
        if "seconds" not in row:
            return f"{row['ratio']:.2f} of `torch.compile`'s speed"
        peer = f", against {row['most']:.0f} s for PyTorch's" * ("first build" in row["case"])
        return f"{row['seconds']:.2f} s{peer}"

    rows = [row for row in results["rows"] if row["case"].startswith(cases or "")]
    machine = f"On an {results['gpu']}" if results["gpu"] else "On two cores, with no GPU"
    return _markdown([machine, "Measured"], [[row["case"], measured(row)] for row in rows])


def transfers() -> str:
    results = _results("transfers")
    tables = [_markdown(table.header, table.lines) for table in transfer_tables(results)]
    return f"On an {results['gpu']}, with {results['host_threads']} cores:\n\n" + "\n".join(tables)


def _model_line(row: Row) -> list[str]:
    if "tokens_per_second" in row:
        cells = {who: f"{rate:,} tokens/s" for who, rate in row["tokens_per_second"].items()}
    else:
        cells = {who: f"{ms:.{1 + (ms < 2)}f} ms" for who, ms in row["milliseconds"].items()}
    for who in cells if "most_gigabytes" in row else ():
        cells[who] += f", {row['peak_gigabytes'][who]:.1f} GB"
    ratio = f"{row['ratio']:.2f}×" * (len(cells) > 1) + " our bfloat16" * ("bfloat16" in cells)
    return [row["case"], *(cells.get(who, "") for who in (OURS, "eager", "compile")), ratio]


def models() -> str:
    results = _results("models")
    header = [f"On an {results['gpu'].split()[1]}", "warpsmith", "Eager", "`torch.compile`"]
    table = _markdown([*header, "Speed-up"], list(map(_model_line, results["rows"])))
    return f"{table}\n{results['method']}\n"


def decoding_limits() -> str:
    lines = [
        [row["case"], f"{row['reads_per_second']:,} tokens/s", f"{row['share']:.0%}"]
        for row in _results("models")["rows"]
        if "share" in row
    ]
    return _markdown(["Case", "Weight-reading limit", "Our share of it"], lines)


def portable() -> str:
    results = _results("portable")
    lines = [
        [
            row["case"],
            str(row.get("teraflops", "")),
            f"{row['ratio']:.2f}× {row['peer']}" if "peer" in row else "",
        ]
        for row in results["rows"]
    ]
    return _markdown([f"On an {results['gpu'].split()[1]}", "TFLOP/s", "Speed"], lines)


def _low_precision_cells(row: Row) -> list[str]:
    if "tokens_per_second" in row:
        ours = f"{row['tokens_per_second'][OURS]:,} tokens/s"
    elif "milliseconds" in row:
        ours = f"{row['milliseconds'][OURS]:.1f} ms"
    else:
        ours = f"{report.format_time(row['microseconds'][OURS])} µs"
    return [row["case"], ours, f"{row['ratio']:.2f}× {row['peer']}"]


def low_precision() -> str:
    results = _results("low_precision")
    rows, gpu = [row for row in results["rows"] if "ratio" in row], results["gpu"].split()[1]
    table = _markdown([f"On an {gpu}", OURS, "Speed"], list(map(_low_precision_cells, rows)))
    products = [row for row in rows if row["case"].startswith("int4")]
    names = list(products[0]["microseconds"])
    lines = [[x["case"], *map(report.format_time, x["microseconds"].values())] for x in products]
    return f"{table}\n{_markdown(['µs', *names], lines)}"


def moe() -> str:
    results = _results("moe")
    lines = [
        [
            row["case"],
            report.format_time(row["microseconds"][OURS]),
            f"{row['teraflops']:.0f}",
            f"{row['ratio']:.2f}× {row['peer']}",
        ]
        for row in results["rows"]
    ]
    return _markdown([f"On an {results['gpu'].split()[1]}", "µs", "TFLOP/s", "Speed"], lines)


def _time_and_peak(row: Row, who: str) -> str:
    if (time := row["milliseconds"].get(who)) is None:
        return ""
    peak = f", {row['peak_gigabytes'][who]:.1f} GB" if "peak_gigabytes" in row else ""
    return f"{time:.{1 + (time < 3)}f} ms{peak}"


def fine_tuning() -> str:
    def line(row: Row) -> list[str]:
        times = row["milliseconds"]
        other = next((x for x in ("Liger", "TRL", "our bfloat16") if x in times), None)
        cells = [_time_and_peak(row, who) for who in (OURS, "eager", "compile")]
        ratio = f"{row['ratio']:.2f}×" * (len(times) > 1)
        return [
            row["case"],
            *cells,
            f"{other}: {_time_and_peak(row, other)}" if other else "",
            ratio,
        ]

    results = _results("fine_tuning")
    header = [f"On an {results['gpu'].split()[1]}", OURS, "Eager", "`torch.compile`", "Other"]
    return _markdown([*header, "Speed-up"], list(map(line, results["rows"])))


def engine() -> str:
    results = _results("engine")
    lines = []
    for row in results["rows"]:
        rate = row.get("tokens_per_second", {}).get(OURS)
        lines.append([row["case"], f"{row['figure']:.2f}", f"{rate:,}" if rate else ""])
    table = _markdown([f"On an {results['gpu'].split()[1]}", "Measured", "Tokens/s"], lines)
    return f"{table}\nThe bandwidth was {results['gigabytes_per_second']:,} GB/s.\n"


def hybrid() -> str:
    def line(row: Row) -> list[str]:
        if "share" in row:
            rate, limit = row["tokens_per_second"][OURS], row["reads_per_second"]
            return [row["case"], f"{rate:,} tokens/s", f"{limit:,} tokens/s", f"{row['share']:.0%}"]
        (peer,) = row["milliseconds"].keys() - {OURS}
        ours, theirs = (_time_and_peak(row, who) for who in (OURS, peer))
        return [row["case"], ours, f"{peer}: {theirs}", f"{row['ratio']:.2f}×"]

    results = _results("hybrid")
    header = [f"On an {results['gpu'].split()[1]}", OURS, "Against", "Speed"]
    return _markdown(header, list(map(line, results["rows"])))


def gains(*cases: str) -> str:
    """Each of `cases` is the start of a case's name, with commas for its spaces."""
    files = [_results(name) for name in ("fine_tuning", "hybrid", "models")]
    rows, lines = [row for results in files for row in results["rows"]], []
    for case in cases:
        row = next(row for row in rows if row["case"].startswith(case.replace(",", " ")))
        if "tokens_per_second" in row:
            cells = _model_line(row)[1:4]
        else:
            cells = [_time_and_peak(row, who) for who in (OURS, "eager", "compile")]
        ratio = f"{row['ratio']:.1f}×" * (len(row["milliseconds"]) > 1)
        lines.append([row["case"], *cells, ratio])
    gpu = " or ".join(sorted({results["gpu"].split()[1] for results in files}))
    return _markdown([f"On an {gpu}", OURS, "Eager", "`torch.compile`", "Speed-up"], lines)


def perplexity() -> str:
    results = _results("perplexity")
    rows = results["rows"]
    lines = [
        [format, *(f"{row['perplexity'][format]:.2f}" for row in rows)]
        for format in rows[0]["perplexity"]
    ]
    table = _markdown(["Weights", *(row["model"].rpartition("/")[2] for row in rows)], lines)
    return f"Perplexity on {rows[0]['tokens']:,} tokens of {results['text']}:\n\n{table}"


def cpu_quantized() -> str:
    results = _results("cpu_quantized")
    rows = results["rows"]
    header = ["Layer", *(f"{count} row{'s' * (count != '1')}" for count in rows[0]["ratios"])]
    lines = [[row["layer"], *(f"{x:.2f}" for x in row["ratios"].values())] for row in rows]
    machine = f"{results['threads']} cores with {results['cpu']}"
    return (
        f"A quantised layer's time over a plain one's, on {machine}:\n\n{_markdown(header, lines)}"
    )


def families() -> str:
    results = _results("families")
    parts = {
        "norms": {"rms_norm", "layer_norm"},
        "gated MLP": {"gated_linear", "silu_mul", "gelu_mul"},
        "experts": {"moe"},
        "attention": {"scaled_dot_product_attention"},
        "rotary embedding": {"rope"},
        "residuals": {"add_rms_norm", "add_layer_norm"},
        "loss": {"linear_cross_entropy"},
    }
    groups: dict[str, list[str]] = {}
    for name, ran in results["ops"].items():
        served = ", ".join(part for part, ops in parts.items() if ops.intersection(ran or ()))
        label = "Not tested" if ran is None else served.capitalize().replace("mlp", "MLP")
        shown = f"**{name}**" if results["own_loop"].get(name, "") is None else name
        groups.setdefault(label or "Linear layers alone", []).append(shown)
    order = sorted(groups, key=lambda label: (label == "Not tested", -label.count(","), label))
    table = _markdown(["Ours", "Model types"], [[x, ", ".join(groups[x])] for x in order])
    return f"On transformers {results['transformers']}:\n\n{table}"


_OF_OPS = (machines, peers, headline, ladder, ops, variants)
_OF_MODELS = (models, decoding_limits, low_precision, moe, perplexity, cpu_quantized, families)
_OF_JOBS = (gains, fine_tuning, engine, hybrid, workbench, transfers, portable)
_TABLES: dict[str, Callable[..., str]] = {
    table.__name__: table for table in (*_OF_OPS, *_OF_MODELS, *_OF_JOBS)
}


def filled(text: str) -> str:
    def fill(block: re.Match[str]) -> str:
        name, *arguments = block[2].split()
        return block[1] + _TABLES[name](*arguments) + block[3]

    return _BLOCK.sub(fill, text)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def _steps_shown(family: str, index: int) -> list[str]:
    """A plot has the steps of its table, without the variants that are meant for other shapes."""
    text = "".join(page.read_text("utf-8") for page in pages())
    table = re.search(rf"<!-- table: ladder {family} {index} (\S+)", text)
    return table[1].split(",") if table else []


def draw_plots() -> None:
    from warpsmith.bench.plot import (
        save_fine_tuning_plot,
        save_length_plot,
        save_loss_plot,
        save_plot,
    )

    curves = next(row for row in _results("low_precision")["rows"] if "losses" in row)
    save_loss_plot(curves, ROOT / "docs/images/fp8_loss.png")
    tuned = _results("loss_curves")["curves"]
    save_fine_tuning_plot(tuned, ROOT / "docs/images/fine_tuning_loss.png")
    swept = {row["case"]: row for row in _rows("attention", "sweep")}
    lengths = {case.sample.shapes[0][2]: swept[str(case)] for case in LENGTHS}
    save_length_plot(_results("attention"), lengths, ROOT / "docs/images/attention_lengths.png")
    for family in _RECORDED:
        rows = []
        for index, row in enumerate(_rows(family, "ladder")):
            if steps := _steps_shown(family, index):
                times = {step: row["microseconds"][step] for step in (*steps, "eager")}
                rows.append(row | {"microseconds": times})
        if rows:
            save_plot(
                {**_results(family), "rows": rows}, ROOT / "docs" / "images" / f"{family}.png"
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a table is out of date")
    check = parser.parse_args().check
    stale = False
    for page in pages():
        text = page.read_text("utf-8")
        if (current := filled(text)) == text:
            continue
        stale = True
        print(f"{page.relative_to(ROOT)} {'is out of date' if check else 'updated'}")
        if not check:
            page.write_text(current, "utf-8")
    if not check:
        draw_plots()
    return int(check and stale)


if __name__ == "__main__":
    sys.exit(main())
