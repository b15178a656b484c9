"""A run's model as one ONNX file, with its preprocessing and class names inside.

    langguide export runs/fit/RUN --out classifier.onnx

The input `images` is uint8 RGB, [batch, height, width, 3], of any size. The outputs are `logits` and `probabilities`,
and the metadata entry `classes` is a JSON list of their names. The file's path is printed last.
A model over 2 GB gets a second file for its weights, which must stay beside the first.
"""

from pathlib import Path

from ..model import load_model
from ..system.cli import Parser
from ..system.errors import UserError, printable
from ..tools.export import export_onnx


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder that a run printed")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: RUN/model.onnx")
    args = parser.parse_args(argv)
    path = args.out or args.run / "model.onnx"
    if path.suffix != ".onnx" or path.is_dir():
        raise UserError(f"--out {path} must name a file that ends in .onnx")
    for file in export_onnx(load_model(args.run), path):
        print(printable(str(file)))
