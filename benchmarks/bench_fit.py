"""Times `fit`'s features against the bare backbone, and the whole command on 100,000 images in 1,000 classes.

python -m benchmarks.bench_fit PHOTOS
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

from common.data import Images, load_unlabelled
from common.runs.environment import environment
from common.system.cli import Parser
from common.system.devices import autocast, choose_device, choose_precision, precision_name
from common.system.files import write_json
from common.tools.fit.run import frozen_model
from common.tools.fit.settings import BACKBONE
from common.train.features import features_of

ROOT = Path(__file__).parents[1]
ROUNDS = 3
IMAGES = 64
CLASSES = 1000
EACH = 100
SIDE = 16  # one patch an image keeps the first run short, and the features as wide


@torch.no_grad()
def feature_speed(photos: Images, device: torch.device, precision: torch.dtype) -> dict[str, float]:
    """Images a second, in alternating rounds: from files into the cache, and for transformers' model on tensors."""
    from transformers import AutoModel

    model = frozen_model(BACKBONE, 224, ["", ""]).to(device)
    bare = AutoModel.from_pretrained(BACKBONE).vision_model.to(device)
    batch = torch.rand(8, 3, 224, 224, device=device)
    times = []
    for rows in torch.arange(ROUNDS * IMAGES).split(IMAGES):
        start = time.perf_counter()
        features_of(model, photos.take(rows), precision)
        middle = time.perf_counter()
        with autocast(device, precision):
            for _ in range(IMAGES // len(batch)):
                bare(batch).pooler_output.cpu()
        times.append((middle - start, time.perf_counter() - middle))
    return {name: IMAGES / median(seconds) for name, seconds in zip(("fit", "bare"), zip(*times))}


def large_fit(scratch: Path) -> dict[str, dict[str, float]]:
    """Seconds and peak memory of the command, with nothing cached and then with its features cached."""
    draw = np.random.default_rng(0)
    found = {}
    for label in range(CLASSES):
        (folder := scratch / f"images/kind {label} of thing").mkdir(parents=True)
        pixels = draw.integers(128, size=(SIDE, SIDE, 3)) + draw.integers(128, size=(EACH, SIDE, SIDE, 3))
        for index, image in enumerate(pixels.astype(np.uint8)):
            Image.fromarray(image).save(folder / f"{index}.bmp")
    for name in ("first", "cached"):
        flags = [str(scratch / "images"), "--no-test", "--image-size", str(SIDE), "--out", str(scratch / name)]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "common", "fit", *flags], cwd=ROOT).pid, 0)
        assert status == 0
        found[name] = {"seconds": time.perf_counter() - start, "gigabytes": usage.ru_maxrss * 1024 / 1e9}
    return found


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("photos", type=Path, metavar="PHOTOS", help=f"a folder of {ROUNDS * IMAGES} images or more")
    photos = load_unlabelled(parser.parse_args().photos, False)
    device = choose_device(None)
    precision = choose_precision("auto", device)
    record = {"format": 1, "env": environment(device) | {"precision": precision_name(precision)}}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LANGGUIDE_CACHE"] = scratch
        record["large_fit"] = large_fit(Path(scratch))  # first, since a child's peak memory counts its parent's
        record["images_a_second"] = feature_speed(photos, device, precision)
    write_json(ROOT / "results/benchmarks/fit-speed.json", record)


if __name__ == "__main__":
    main()
