"""A stored model as an ONNX file, which takes decoded images of any size and knows its classes."""

import json
import logging
import math
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..data import read_image
from ..data.augment import eval_views
from ..data.resizing import Resizing
from ..model.classifier import Classifier
from ..model.preprocessing import sample_photo
from ..system.errors import UserError
from ..system.files import writing

OPSET = 18
MOST_BYTES = 2_000_000_000  # ONNX's format holds no more in one file
MOST_LEVELS = 0.5  # of 255: the mean difference between the file's pixels and those of `predict`


def filter_weights(name: str, distance: Tensor) -> Tensor:
    """Pillow's filters."""
    x = distance.abs()
    if name == "bilinear":
        return (1 - x).clamp(min=0)
    if name == "bicubic":
        near = (1.5 * x - 2.5) * x * x + 1
        far = ((-0.5 * x + 2.5) * x - 4) * x + 2
        return torch.where(x < 1, near, far) * (x < 2)
    angle = math.pi * x.clamp(min=1e-6)  # Lanczos
    return angle.sin() * (angle / 3).sin() / angle.square() * (x < 3)


def resizing_matrix(positions: Tensor, shorter: Tensor, size: int, resizing: Resizing) -> Tensor:
    """[size, length]: how much each of the `positions` along one side adds to each new pixel.

    This is `data.resizing.resize` in tensors. ONNX's own Resize has other filters than Pillow's.
    """
    length = positions[-1] + 1
    resized = torch.full_like(length, resizing.outer_size(size))
    if resizing.keeps_shape:
        resized = (resized * length / shorter).floor()
    margin = (resized - size) / 2
    start = margin.round() if resizing.rounds_to_even else margin.floor()
    step = length / resized
    centres = (start + torch.arange(size)[:, None] + 0.5) * step
    if resizing.filter == "nearest":
        return (centres.floor() == positions).float()
    weights = filter_weights(resizing.filter, ((positions + 0.5 - centres) / step.clamp(min=1)).float())
    return weights / weights.sum(1, keepdim=True)


class WithPreprocessing(nn.Module):
    """uint8 RGB [N, height, width, 3] to logits and probabilities."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def resized(self, images: Tensor) -> Tensor:
        """Like Pillow, it resizes one side and then the other, and keeps whole levels after each."""
        rows = torch.arange(images.shape[1]).double()
        columns = torch.arange(images.shape[2]).double()
        shorter = torch.minimum(rows[-1], columns[-1]) + 1
        across = resizing_matrix(columns, shorter, self.model.spec["stored_size"], self.model.resizing)
        down = resizing_matrix(rows, shorter, self.model.spec["stored_size"], self.model.resizing)
        pixels = images.permute(0, 3, 1, 2).float()
        pixels = (pixels @ across.T + 0.5).floor().clamp(0, 255)
        return (down @ pixels + 0.5).floor().clamp(0, 255)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(eval_views(self.resized(images) / 255, self.model.image_size)[0])
        return logits, logits.softmax(1)


def exported(model: Classifier) -> Any:
    size = model.spec["stored_size"]
    program = torch.onnx.export(
        WithPreprocessing(model).eval(),
        (torch.zeros(2, size + 3, size + 5, 3, dtype=torch.uint8),),
        input_names=["images"],
        output_names=["logits", "probabilities"],
        dynamic_shapes=({0: "batch", 1: "height", 2: "width"},),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    program.model.metadata_props["preprocessing"] = "none: give upright uint8 RGB, [batch, height, width, 3]"
    return program.model


def require_same_logits(model: Classifier, file: Path) -> None:
    """On photographs that `predict` reads from their files.

    Pillow may resize the sides in the other order, and so round some pixels the other way, which moves the logits a
    little. So they must agree closely only on a photograph that has the model's size already.
    """
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    size = model.spec["stored_size"]
    wide = sample_photo()
    tall = wide.transpose(Image.Transpose.ROTATE_90)
    is_unchanged = model.resizing.share == 1
    for photo, tolerance in (wide.resize((size, size)), 0.01 if is_unchanged else 0.1), (wide, 0.1), (tall, 0.1):
        photo.save(file.with_name("trial.png"))
        pixels = read_image(file.with_name("trial.png"), size, model.resizing)[None]
        given = np.array(photo)[None]
        if (WithPreprocessing(model).resized(torch.from_numpy(given)) - pixels).abs().mean() > MOST_LEVELS:
            raise ValueError("the file would resize images in another way")
        ours = model(eval_views(pixels, model.image_size)[0])
        (theirs,) = session.run(["logits"], {"images": given})
        difference = (torch.from_numpy(theirs) - ours).abs().max().item()
        if not difference <= tolerance * max(1, ours.abs().max().item()):
            raise ValueError(f"ONNX Runtime's logits differ by {difference:.2g}")


def export_onnx(model: Classifier, path: Path) -> list[Path]:
    """Write the file, if ONNX Runtime then agrees with `predict`. Returns it, after any second file for its weights."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError('export needs an extra: pip install "langguide[onnx]", or ".[onnx]" in a clone')
    import onnx_ir

    for library in "torch.onnx", "onnxscript", "onnx_ir":
        logging.getLogger(library).setLevel(logging.ERROR)
    names = [path.name]
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > MOST_BYTES:
        names.insert(0, f"{path.name}.{model.weights_key}.data")  # a name that no file of the user's has
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                weights_file = names[0] if len(names) > 1 else None
                onnx_ir.save(exported(model), Path(scratch, path.name), "protobuf", external_data=weights_file)
                require_same_logits(model, Path(scratch, path.name))
        except OSError:
            raise
        except Exception as error:  # the exporter, protobuf and the runtime share no error type
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{model.spec['backbone']} cannot be exported ({cause}): use `load_model`") from None
        return [Path(scratch, name).replace(path.with_name(name)) for name in names]
