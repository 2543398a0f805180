"""Labels a folder of photographs with a pretrained timm classifier.

It does so twice: through Pipeline and image.preprocess, and as a plain PyTorch loop with the
model's own preprocessing. Both decode on the same number of threads.
"""

import argparse
import collections
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import timm.data
import torch
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

import warpsmith as ws

STAGES = ("source", "staging", "upload", "compute", "download")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

Batch = tuple[list[Path], list[Any]]


class Run(NamedTuple):
    best: dict[Path, tuple[int, float]]  # each photograph's class and its probability
    seconds: float
    stages: dict[str, float]


def files_in(folder: Path) -> list[Path]:
    """All but the hidden ones. Pillow tells an image by its contents, whatever its suffix."""
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(
        p for p in found if not any(n.startswith(".") for n in p.relative_to(folder).parts)
    )


def as_bytes(levels: Any, has_16_bits: bool) -> Any:
    """Pillow would clip deep levels to 255. Floats and 32-bit integers have no agreed white, so it
    is the usual one that lies near their brightest level, or else that level.
    """
    levels = np.nan_to_num(levels.astype(np.float64), posinf=0, neginf=0)
    low, high = min(levels.min(), 0), levels.max()
    whites = (65535,) if has_16_bits else (1, 255, 65535)
    # Resampled floats overshoot a little.
    fitting = (white for white in whites if white / 8 < high <= white * 1.25 or has_16_bits)
    white: float | None = next(fitting, None)
    if white is None or low < -white / 4:
        levels, white = levels - low, float(max(high - low, 1e-30))
    return (levels * (255 / white)).round().clip(0, 255).astype(np.uint8)


def upright(path: Path) -> Image.Image:
    with path.open("rb") as file:
        photograph = Image.open(file)
        ImageOps.exif_transpose(photograph, in_place=True)
    if photograph.mode.startswith(("I", "F")):
        return Image.fromarray(as_bytes(np.asarray(photograph), photograph.mode.startswith("I;16")))
    # preprocess takes these three as they are.
    return photograph if photograph.mode in ("L", "RGB", "RGBA") else photograph.convert("RGB")


def pixels_of(photograph: Image.Image) -> Tensor:
    """In pinned memory, which needs no staging. np.asarray would copy under Python's lock."""
    mode, channels = ("L", 1) if photograph.mode == "L" else ("RGBA", 4)
    pixels = ws.host_empty((photograph.height, photograph.width, channels), torch.uint8)
    view = Image.frombuffer(mode, photograph.size, pixels.numpy(), "raw", mode, 0, 1)
    view.readonly = 0
    view.paste(photograph)
    return pixels


def batches(
    paths: Sequence[Path], size: int, finish: Callable[[Image.Image], Any]
) -> Iterator[Batch]:
    """Decodes one batch ahead. A file that cannot be read is named and left out."""

    def collect(pending: Iterable[tuple[Path, Future[Any]]]) -> Iterator[Batch]:
        read = {}
        for path, decoding in pending:
            if (failure := decoding.exception()) is None:
                read[path] = decoding.result()
            else:
                console.print(f"skipped {path}: {failure}")
        if read:
            yield list(read), list(read.values())

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        earlier: list[tuple[Path, Future[Any]]] = []
        for start in range(0, len(paths), size):
            chosen = paths[start : start + size]
            later = [(path, pool.submit(lambda p: finish(upright(p)), path)) for path in chosen]
            yield from collect(earlier)
            earlier = later
        yield from collect(earlier)


def preprocessing_for(config: dict[str, Any]) -> Callable[[list[Tensor]], Tensor]:
    """timm's evaluation transform, as one kernel."""
    _, height, width = config["input_size"]
    scaled = [math.floor(side / config["crop_pct"]) for side in (height, width)]
    if config["crop_mode"] == "border" or (height != width and config["crop_mode"] != "squash"):
        sys.exit("This example follows only models that take a square crop, or a squashed image.")
    return functools.partial(
        ws.image.preprocess,
        size=scaled if config["crop_mode"] == "squash" else scaled[0],
        crop=(height, width),
        mode=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )


def best_of(paths: Sequence[Path], scores: Tensor) -> Iterator[tuple[Path, tuple[int, float]]]:
    probabilities, classes = scores.softmax(1).max(1)
    return zip(paths, zip(classes.tolist(), probabilities.tolist(), strict=True), strict=True)


def with_progress(results: Iterable[Any], name: str, files: int, size: int) -> Iterable[Any]:
    return track(results, name, math.ceil(files / size), console=console, transient=True)


def pipelined(model: nn.Module, config: dict[str, Any], paths: Sequence[Path], size: int) -> Run:
    preprocess = preprocessing_for(config)
    pipe = ws.Pipeline(lambda batch: (batch[0], model(preprocess(batch[1]))), borrow=True)
    source = batches(paths, size, pixels_of)
    best: dict[Path, tuple[int, float]] = {}
    for names, scores in with_progress(pipe(source), "warpsmith", len(paths), size):
        best.update(best_of(names, scores))
    stats = pipe.stats()
    return Run(best, stats.seconds, {stage: stats[stage] for stage in STAGES})


def plain(model: nn.Module, config: dict[str, Any], paths: Sequence[Path], size: int) -> Run:
    transform = timm.data.create_transform(**config)
    stages: dict[str, float] = collections.defaultdict(float)
    start = last = time.perf_counter()

    def ended(stage: str, value: Any) -> Any:
        nonlocal last
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        stages[stage] += time.perf_counter() - last
        last = time.perf_counter()
        return value

    source = batches(paths, size, lambda photograph: transform(photograph.convert("RGB")))
    best: dict[Path, tuple[int, float]] = {}
    for names, tensors in with_progress(source, "PyTorch", len(paths), size):
        stacked = ended("staging", torch.stack(ended("source", tensors)))
        scores = ended("compute", model(ended("upload", stacked.to(DEVICE))))
        best.update(best_of(names, ended("download", scores.cpu())))
    return Run(best, time.perf_counter() - start, stages)


def namer_for(model: nn.Module) -> Callable[[int], str]:
    subset = timm.data.infer_imagenet_subset(model)
    return timm.data.ImageNetInfo(subset).index_to_description if subset else "class {}".format


def report(ours: Run, theirs: Run) -> None:
    print(f"\n{'':<10}{'images/s':>10}" + "".join(f"{stage + ', s':>13}" for stage in STAGES))
    for name, run in (("warpsmith", ours), ("PyTorch", theirs)):
        times = "".join(f"{run.stages[stage]:>13.2f}" for stage in STAGES)
        print(f"{name:<10}{len(run.best) / run.seconds:>10.1f}{times}")
    same = sum(ours.best[path][0] == best[0] for path, best in theirs.best.items())
    print(
        f"The top class agrees for {same} of {len(ours.best)} photographs, on the {DEVICE} device."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a name that timm knows")
    parser.add_argument("--weights", help="a file of its weights, in place of a download")
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args()
    if not (paths := files_in(options.folder)):
        parser.error(f"{options.folder} is not a folder with files in it")
    size = max(options.batch, 1)

    overlay = {"file": options.weights} if options.weights else None
    try:
        model = timm.create_model(options.model, pretrained=True, pretrained_cfg_overlay=overlay)
    except (OSError, RuntimeError) as failure:
        parser.error(f"cannot load {options.model}: {failure}")
    model = model.eval().to(DEVICE)
    config = timm.data.resolve_model_data_config(model)
    torch.set_grad_enabled(False)
    # Neither loop should be timed while kernels load.
    blank = torch.zeros(300, 300, 3, dtype=torch.uint8, device=DEVICE)
    model(preprocessing_for(config)([blank] * min(size, len(paths))))

    ours = pipelined(model, config, paths, size)
    if not ours.best:
        parser.error(f"{options.folder} holds no image that Pillow can read")
    name_of = namer_for(model)
    for path, (label, probability) in ours.best.items():
        name = os.fsencode(path.relative_to(options.folder)).decode(errors="backslashreplace")
        print(f"{name}\t{probability:.0%}\t{name_of(label)}")
    report(ours, plain(model, config, list(ours.best), size))
    return 0


if __name__ == "__main__":
    sys.exit(main())
