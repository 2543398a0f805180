"""`warpsmith profile` with Nsight Compute. Counters that are set here are made up, not measured."""

import re
import sys

import pytest

from support import ROOT, program, run
from warpsmith._native.gpus import flops_per_clock
from warpsmith.cli import main
from warpsmith.profile.counters import Launch, read_hot_line, read_launches
from warpsmith.profile.diagnosis import RULES, diagnose
from warpsmith.profile.roofline import point_of

PLANTED = ROOT / "tests/profile/planted.py"
MEMORY = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"
COMPUTE = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
CACHES = "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"
LANES = "smsp__thread_inst_executed_per_inst_executed.ratio"
STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio".format
REQUESTS = "l1tex__t_requests_pipe_lsu_mem_{}.sum".format
UNREMARKABLE = {
    "gpu__time_duration.sum": 1e5,
    "device__attribute_multiprocessor_count": 100,
    "launch__grid_size": 5000,
    "sm__cycles_active.avg": 1e5,
    "sm__warps_active.avg.pct_of_peak_sustained_active": 80,
    "smsp__inst_executed.sum": 1e7,
    "memory_l1_wavefronts_shared_ideal": 1e6,
    "memory_l2_theoretical_sectors_global_ideal": 1e6,
    REQUESTS("global_op_ld"): 1e6,
    STALL("wait"): 2,
    STALL("selected"): 1,
    **{MEMORY: 15, COMPUTE: 15, CACHES: 15, LANES: 32},
}
FAULTS = {
    "latency bound": {},
    "launch overhead": {"gpu__time_duration.sum": 2500, "launch__grid_size": 1},
    "too little parallelism": {"launch__grid_size": 8},
    "contended atomics": {REQUESTS("global_op_red"): 1e6},
    "register spills": {REQUESTS("local_op_st"): 1e6},
    "bank conflicts": {"memory_l1_wavefronts_shared": 8e6},
    "uncoalesced access": {"memory_l2_theoretical_sectors_global": 8e6},
    "warp divergence": {LANES: 9},
    "memory bound": {MEMORY: 90, STALL("long_scoreboard"): 30},
    "compute bound": {COMPUTE: 90},
    "cache bound": {CACHES: 90},
    "waiting on global loads": {STALL("long_scoreboard"): 30},
    "waiting at barriers": {STALL("barrier"): 30},
}


def diagnoses(*changes):
    metrics = {name: value for change in (UNREMARKABLE, *changes) for name, value in change.items()}
    return [finding.diagnosis for finding in diagnose(Launch(0, "k", "", "", metrics))]


@pytest.mark.parametrize("fault", ["latency bound", *RULES])
def test_each_rule_fires_alone(fault):
    assert diagnoses(FAULTS[fault]) == [fault]


def test_warps_that_queue_for_the_schedulers_are_compute_bound_sooner():
    assert diagnoses({COMPUTE: 65, STALL("not_selected"): 30}) == ["compute bound"]
    assert diagnoses({COMPUTE: 65}) == ["latency bound"]


def test_waste_that_costs_no_time_comes_second_or_not_at_all():
    conflicts = FAULTS["bank conflicts"]
    assert diagnoses(conflicts, {MEMORY: 72}) == ["bank conflicts", "memory bound"]
    assert diagnoses(conflicts, {MEMORY: 90}) == ["memory bound", "bank conflicts"]
    assert diagnoses(conflicts, {COMPUTE: 90}) == ["compute bound", "bank conflicts"]
    assert diagnoses(conflicts, {"sm__cycles_active.avg": 1e7}) == ["latency bound"]


def test_a_raw_page_with_few_counters():
    page = """==PROF== Connected
"ID","Kernel Name","Grid Size","gpu__time_duration.sum","lts__t_sector_hit_rate.pct"
"","","","ns","%"
"3","k(float *, int)","(4, 1, 1)","1,234,500","n/a"
"""
    (launch,) = read_launches(page)
    assert (launch.place, launch.name, launch.microseconds) == (3, "k(float *, int)", 1234.5)
    assert launch.l2_hit_rate is launch.occupancy_limit is point_of(launch) is None
    assert diagnose(launch)[0].diagnosis == "not enough counters"


def test_a_source_page_with_quotes_and_carriage_returns():
    page = """"File Path","a.cu"
"Line No","Source","Address","Source","# Samples","stall_wait"
"7","f("a","b");\r","-","-","30","1"
"","","0x10","MOV R1, R2","30","1"
"File Path","b.h"
"Line No","Source","Address","Source","# Samples","stall_wait"
"7","g();","-","-","10","-"
"""
    assert read_hot_line(page) == ("a.cu", 7, 'f("a","b");', 0.75)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "Nsight Compute .* was not found. Install it"),
        (
            "echo '==ERROR== ERR_NVGPUCTRPERM - no permission'; exit 1",
            "RestrictProfilingToAdminUsers=0",
        ),
        ("echo '==ERROR== failed to connect to the CUDA driver' >&2; exit 1", "no NVIDIA driver"),
        ("exit 0", "launched none that matched"),
        ("exit 3", "it exited with 3"),
        ('echo "==ERROR== $*"', "--clock-control=none"),
    ],
)
def test_what_goes_wrong_has_its_cause_and_spares_the_old_report(
    script, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("WARPSMITH_NCU", str(tmp_path / "ncu"))
    if script:
        program(
            tmp_path / "ncu",
            f'[ "$1" = --version ] && echo Nsight Compute Version 1.0 && exit\n{script}',
        )
    report = tmp_path / "old.ncu-rep"
    report.write_text("old")
    assert main(["profile", "-o", str(report), "--", "true"]) == 1
    assert re.search(message, capsys.readouterr().err) and report.read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "profile what?"),
        (["--", "no_such_train.py"], "write `python no_such_train.py`"),
        (["missing.ncu-rep"], "is not one existing file"),
        (["-k", "(", "--", "true"], "wanted a regular expression"),
        (["--roofline", "roof.txt", "--", "true"], "wanted a .png"),
        (["-o", "no/such/folder", "--", "true"], "there is no folder no/such"),
        (["--timeline", "--", "true"], "left no trace"),
    ],
)
def test_bad_usage(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["profile", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sample", "diagnosis"),
    [
        ("transposeCoalesced", "bank conflicts"),
        ("transposeNoBankConflicts", "memory bound"),
        ("sobelDouble", "compute bound"),
    ],
)
def test_the_reports_that_come_with_nsight_compute(sample, diagnosis, real_ncu, capsys, tmp_path):
    patterns = (
        f"{folder}extras/samples/*/{sample}.ncu-rep" for folder in ("", "../nsight-compute*/")
    )
    report = next((path for pattern in patterns for path in real_ncu.parent.glob(pattern)), None)
    if report is None:
        pytest.skip("this Nsight Compute has no samples")
    roofline = ["--roofline", str(tmp_path / "roof.png")] * (diagnosis == "compute bound")
    assert main(["profile", *roofline, str(report)]) == 0
    printed = capsys.readouterr().out
    assert f"diagnosis     {diagnosis}" in printed and re.search(r"\.cu:\d+\s+\(\d+%\)", printed)
    assert (tmp_path / "roof.png").exists() == bool(roofline)


@pytest.mark.binding
def test_the_planted_kernels_compile(tmp_path):
    printed = run(
        sys.executable, PLANTED, CUDA_VISIBLE_DEVICES="", WARPSMITH_CACHE_DIR=tmp_path
    ).stdout
    assert {name.replace("_", " ") for name in printed.split()} < set(RULES)


@pytest.mark.parametrize(
    ("major", "minor", "sms", "peak"), [(8, 7, 16, 204.8e9), (8, 7, 8, 102.4e9), (11, 0, 20, 273e9)]
)
def test_a_jetson_has_a_memory_ceiling_without_counters_of_dram(major, minor, sms, peak):
    metrics = {name: value for name, value in UNREMARKABLE.items() if name != MEMORY} | {
        "device__attribute_integrated": 1,
        "device__attribute_compute_capability_major": major,
        "device__attribute_compute_capability_minor": minor,
        "device__attribute_multiprocessor_count": sms,
        "lts__d_sectors_fill_sysmem.sum": 0.6 * peak * 1e-4 / 32,
        "lts__t_sectors_aperture_sysmem_op_write.sum": 0.3 * peak * 1e-4 / 32,
    }
    launch = Launch(0, "k", "", "", metrics)
    assert launch.memory == pytest.approx(0.9)
    assert diagnose(launch)[0].diagnosis == "memory bound"


@pytest.mark.parametrize(
    ("name", "capability", "sms", "gigahertz", "teraflops"),
    [
        ("Tesla T4", "7.5", 40, 1.59, 65),
        ("NVIDIA A100-SXM4-80GB", "8.0", 108, 1.41, 312),
        ("Orin", "8.7", 16, 1.3, 42.5),
        ("NVIDIA L4", "8.9", 58, 2.04, 121),
        ("NVIDIA GeForce RTX 4090", "8.9", 128, 2.52, 165),
        ("NVIDIA B200", "10.0", 148, 1.86, 2250),
        ("NVIDIA GeForce RTX 5090", "12.0", 170, 2.41, 210),
    ],
)
def test_the_tensor_cores_peaks_are_the_data_sheets(name, capability, sms, gigahertz, teraflops):
    peak = flops_per_clock(capability, name)["tensor"] * sms * gigahertz / 1e3
    assert peak == pytest.approx(teraflops, rel=0.02)
