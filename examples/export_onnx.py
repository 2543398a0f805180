"""Exports the whole way from a camera's frame to class scores as one standard ONNX model.

The frame's conversion from NV12, the lens's correction, the resizing and the classifier all go
into the file, which TensorRT or onnxruntime then runs without warpsmith or PyTorch.
"""

import argparse
from pathlib import Path

import onnxruntime
import timm
import timm.data
import torch
from torch import Tensor, nn

import warpsmith as ws


class FrameClassifier(nn.Module):
    def __init__(self, classifier: nn.Module, camera: ws.image.Camera) -> None:
        super().__init__()
        self.classifier, self.camera = classifier, camera
        self.config = timm.data.resolve_model_data_config(classifier)

    def forward(self, frames: Tensor) -> Tensor:
        side = self.config["input_size"][-1]
        batch = ws.image.preprocess(
            frames,
            round(side / self.config["crop_pct"]),
            crop=side,
            source="nv12",
            camera=self.camera,
            mean=self.config["mean"],
            std=self.config["std"],
        )
        return self.classifier(batch).softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a classifier of timm")
    parser.add_argument("--frame", type=int, nargs=2, default=[480, 640], metavar=("H", "W"))
    options = parser.parse_args()
    height, width = options.frame

    # Put your own calibration here, as OpenCV's calibrateCamera returns it.
    matrix = [[0.8 * width, 0, width / 2], [0, 0.8 * width, height / 2], [0, 0, 1]]
    camera = ws.image.Camera(matrix, [-0.2, 0.05, 0, 0])
    classifier = timm.create_model(options.model, pretrained=True)
    model = ws.optimize(FrameClassifier(classifier, camera).eval())

    frames = torch.randint(256, (1, height * 3 // 2, width), dtype=torch.uint8)
    torch.onnx.export(
        model,
        (frames,),
        options.output,
        external_data=False,
        verbose=False,
        input_names=["frames"],
        output_names=["scores"],
    )

    (scores,) = onnxruntime.InferenceSession(options.output).run(None, {"frames": frames.numpy()})
    difference = (torch.from_numpy(scores) - model(frames)).abs().max()
    print(f"Wrote {options.output}. onnxruntime's scores differ by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
