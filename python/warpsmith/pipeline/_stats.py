"""Where a pipeline's time went."""

from dataclasses import dataclass
from typing import Any

_ADVICE = {
    "source": "Read or decode on several threads, as with a DataLoader's workers.",
    "staging": "Have the source fill pinned memory, from host_empty.",
    "upload": "Send fewer bytes, such as uint8, and convert them on the GPU.",
    "compute": "The transfers are hidden. If its kernels are short, try cuda_graph=True.",
    "download": "Return less, or keep the results on the GPU with output='cuda'.",
    "caller": "The pipeline waits for the loop that takes its results.",
}
_ON_EACH_DEVICE = ("upload", "compute", "download")


@dataclass
class Stats:
    """Seconds over a whole run. Upload, compute and download are summed over the devices."""

    devices: int = 1
    items: int = 0
    dropped: int = 0
    seconds: float = 0.0
    source: float = 0.0
    staging: float = 0.0
    upload: float = 0.0
    compute: float = 0.0
    download: float = 0.0
    caller: float = 0.0
    # The time for which a device had an item between the start of its upload and its result.
    occupied: float = 0.0

    @property
    def overlap(self) -> float:
        """The share of upload, compute and download that others hid: 0 if serial, at most 2/3."""
        total = self.upload + self.compute + self.download
        return max(0.0, 1 - self.occupied / total) if total else 0.0

    @property
    def bottleneck(self) -> str | None:
        """The stage that was busy for longest; None before the first result."""
        # A source whose items are dropped is waited for all the time, and is not too slow.
        stages = [stage for stage in _ADVICE if stage != "source" or not self.dropped]
        return max(stages, key=self._busy) if self.items else None

    def _busy(self, stage: str) -> float:
        return getattr(self, stage) / (self.devices if stage in _ON_EACH_DEVICE else 1)

    def __getitem__(self, name: str) -> Any:
        if not hasattr(self, name):
            raise KeyError(name)
        return getattr(self, name)

    def __str__(self) -> str:
        if self.bottleneck is None:
            return "No results yet"
        dropped = f", {self.dropped} dropped" if self.dropped else ""
        return "\n".join(
            [
                f"{self.items} items in {self.seconds:.3f} s{dropped}; overlap {self.overlap:.0%}",
                *(
                    f"  {stage:<9}{1e3 * self[stage] / self.items:9.2f} ms each"
                    for stage in _ADVICE
                ),
                f"Bottleneck: {self.bottleneck}. {_ADVICE[self.bottleneck]}",
            ]
        )
