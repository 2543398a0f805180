"""From a launch's counters to what holds it back, and what to try."""

from collections.abc import Callable
from typing import NamedTuple

from .counters import Launch

# At this share of a ceiling, that ceiling is the limit.
_BOUND = 0.7
# Work done over work needed, from which on waste is worth a word.
_WASTEFUL = 1.5
_REQUESTS = "l1tex__t_requests_pipe_lsu_mem_{}.sum"
_INSTRUCTIONS = "smsp__inst_executed.sum"


class Finding(NamedTuple):
    diagnosis: str
    evidence: str
    advice: str


def _busiest(launch: Launch) -> float:
    return max(launch.memory or 0, launch.compute or 0)


def _launch_overhead(launch: Launch) -> str | None:
    if launch.microseconds < 5 and _busiest(launch) < 0.2:
        return f"it takes {launch.microseconds:.1f} µs, little more than an empty kernel"
    return None


def _contended_atomics(launch: Launch) -> str | None:
    atomics = launch.count(*map(_REQUESTS.format, ("global_op_red", "global_op_atom")))
    others = launch.count(*map(_REQUESTS.format, ("global_op_ld", "global_op_st")))
    # Atomics on different addresses keep the caches or memory busy. On one, all wait their turn.
    if atomics > max(0.1 * others, 1000) and _busiest(launch) < 0.3:
        return (
            f"{atomics / (atomics + others):.0%} of its accesses are atomic, and little else moves"
        )
    shared = launch.count("smsp__inst_executed_op_shared_atom.sum")
    passes = launch.count("l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum")
    if shared > 0.01 * launch.count(_INSTRUCTIONS) and passes > 6 * shared:
        return f"an atomic on shared memory takes {passes / shared:.0f} passes"
    return None


def _register_spills(launch: Launch) -> str | None:
    local = launch.count(*map(_REQUESTS.format, ("local_op_ld", "local_op_st")))
    instructions = launch.count(_INSTRUCTIONS)
    if local > 0.02 * instructions > 0:
        return f"{100 * local / instructions:.0f} requests to local memory in 100 instructions"
    return None


def _uncoalesced_access(launch: Launch) -> str | None:
    sectors = launch.count("memory_l2_theoretical_sectors_global")
    needed = launch.count("memory_l2_theoretical_sectors_global_ideal")
    if sectors > _WASTEFUL * needed > 0 and sectors - needed > 0.05 * _sm_cycles(launch):
        return f"its warps touch {sectors / needed:.1f} times the 32-byte sectors that they need"
    return None


def _bank_conflicts(launch: Launch) -> str | None:
    passes = launch.count("memory_l1_wavefronts_shared")
    needed = launch.count("memory_l1_wavefronts_shared_ideal")
    if passes > _WASTEFUL * needed > 0 and passes - needed > 0.1 * _sm_cycles(launch):
        return f"shared memory takes {passes / needed:.1f} times the passes that it needs"
    return None


def _sm_cycles(launch: Launch) -> float:
    """Of all SMs. Each makes one pass over L1 a cycle, so waste far below this costs no time."""
    return launch.count("sm__cycles_active.avg") * _sms(launch)


def _sms(launch: Launch) -> float:
    return launch.count("device__attribute_multiprocessor_count")


def _warp_divergence(launch: Launch) -> str | None:
    lanes = launch.count("smsp__thread_inst_executed_per_inst_executed.ratio")
    # A warp that feeds the tensor cores runs on one lane by design.
    uses_tensor_cores = (
        launch.count("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed") > 5
    )
    if 0 < lanes < 20 and not uses_tensor_cores:
        return f"{lanes:.0f} of a warp's 32 lanes are active, on average"
    return None


def _too_little_parallelism(launch: Launch) -> str | None:
    blocks = launch.count("launch__grid_size")
    if _busiest(launch) > 0.5:
        return None
    if 0 < blocks < 0.9 * _sms(launch):
        return f"it has {blocks:.0f} blocks for {_sms(launch):.0f} SMs"
    if launch.occupancy is not None and launch.occupancy < 0.2:
        return f"its SMs hold {launch.occupancy:.0%} of the warps that they could"
    return None


def _memory_bound(launch: Launch) -> str | None:
    share = launch.memory or 0
    return f"it uses {share:.0%} of the memory's bandwidth" if share >= _BOUND else None


def _compute_bound(launch: Launch) -> str | None:
    share = launch.compute or 0
    # Warps that are ready, and queue for a scheduler or a unit, are not short of company.
    queued = launch.main_stall and launch.main_stall[0] in ("not selected", "math pipe throttle")
    if share >= (0.5 if queued else _BOUND):
        return f"the SMs' busiest unit is at {share:.0%} of its rate"
    return None


def _cache_bound(launch: Launch) -> str | None:
    share = launch.caches or 0
    if share >= _BOUND > _busiest(launch):
        return f"L1, shared memory or L2 is at {share:.0%} of its rate"
    return None


def _stalled_on(reason: str) -> Callable[[Launch], str | None]:
    def rule(launch: Launch) -> str | None:
        stall = launch.main_stall
        if stall and stall[0] == reason and max(_busiest(launch), launch.caches or 0) < _BOUND:
            return f"warps spend {stall[1]:.0%} of their time in the stall `{reason}`"
        return None

    return rule


# Causes first, then ceilings, then symptoms.
RULES: dict[str, tuple[Callable[[Launch], str | None], str]] = {
    "launch overhead": (
        _launch_overhead,
        "Fuse it with its neighbours, give it more work a launch, or replay a CUDA graph.",
    ),
    "too little parallelism": (
        _too_little_parallelism,
        "Split the work into more blocks, or use less of what limits occupancy.",
    ),
    "contended atomics": (
        _contended_atomics,
        "Combine within the warp and the block first, and leave one atomic for each block.",
    ),
    "register spills": (
        _register_spills,
        "Index arrays by constants only (unroll their loops), or raise the register cap.",
    ),
    "bank conflicts": (
        _bank_conflicts,
        "Pad each row of the shared tile by one element, or swizzle it.",
    ),
    "uncoalesced access": (
        _uncoalesced_access,
        "Give neighbouring threads neighbouring addresses, if need be through shared memory.",
    ),
    "warp divergence": (
        _warp_divergence,
        "Group the work so that a warp's lanes take one path, and make blocks whole warps.",
    ),
    "memory bound": (
        _memory_bound,
        "Only fewer bytes help much: fuse it with its neighbours, or use a smaller dtype.",
    ),
    "compute bound": (
        _compute_bound,
        "Issue fewer instructions: wider loads, no float64 literals or divisions, tensor cores.",
    ),
    "cache bound": (
        _cache_bound,
        "Reuse values in registers, and move them with wider loads.",
    ),
    "waiting on global loads": (
        _stalled_on("long scoreboard"),
        "Keep more bytes in flight: 16-byte loads, several before the first use, or more warps.",
    ),
    "waiting at barriers": (
        _stalled_on("barrier"),
        "Even out the work between barriers, use smaller blocks, or shuffle within warps.",
    ),
}
_TOO_FEW_COUNTERS = Finding(
    "not enough counters",
    "the report has no stall reasons",
    "Profile with `warpsmith profile`, or with `ncu --set full`.",
)


def diagnose(launch: Launch) -> list[Finding]:
    """At least one finding, the main one first."""
    findings = [
        Finding(name, evidence, advice)
        for name, (rule, advice) in RULES.items()
        if (evidence := rule(launch))
    ]
    if _launch_overhead(launch):
        return findings[:1]
    # Mending anything else would then gain nothing.
    if (launch.memory or 0) >= 0.85:
        findings.sort(key=lambda finding: finding.diagnosis != "memory bound")
    elif (launch.compute or 0) >= _BOUND > (launch.caches or 0):
        findings.sort(
            key=lambda finding: finding.diagnosis in ("bank conflicts", "uncoalesced access")
        )
    if findings:
        return findings
    if launch.main_stall is None:
        return [_TOO_FEW_COUNTERS]
    evidence = f"no unit is near its ceiling, and the main stall is `{launch.main_stall[0]}`"
    return [
        Finding(
            "latency bound", evidence, "Give each SM more warps, or each thread independent work."
        )
    ]
