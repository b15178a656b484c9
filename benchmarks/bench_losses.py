"""Time, error and peak memory of the fused losses, forward plus backward, against eager PyTorch and torch.compile.

    python benchmarks/bench_losses.py                  # writes results/benchmarks/losses-cpu.{md,json,png}
    python benchmarks/bench_losses.py --device cuda

The rivals are lean: they get precomputed tables, and none of the op's care for ignored rows or extreme scales.
The alignment loss has two, its N x N form and its linear form, and the op is held against the faster.
Its text is MiniLM's vectors of real class descriptions. With bfloat16 inputs, one more rival multiplies in bfloat16.
Errors are against the definitions in float64. The results are saved after each case.
A survey of other shapes, with random text, holds the op against its own fallback, `backend="torch"`.
"""

import ctypes
import functools
import itertools
import operator
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.losses_report import write_plot, write_table  # noqa: E402
from common.losses import (  # noqa: E402
    TAU,
    AlignmentLoss,
    GaussianTextLoss,
    LanguageLoss,
    build,
    reference,
)
from common.system.cli import Parser  # noqa: E402
from common.system.errors import UserError, note, run_command  # noqa: E402
from common.system.files import write_json  # noqa: E402
from common.text import embed_descriptions  # noqa: E402
from common.text.class_text import BUILT_IN, read_entries, wordnet_glosses  # noqa: E402

Step = Callable[[], object]
Loss = Callable[[Tensor], Tensor]
Errors = dict[str, float]  # of the loss and of the gradient
Record = dict[str, Any]
DESCRIBED = {10: "cifar10", 100: "cifar100", 200: "tinyimagenet"}  # the bundled descriptions, by their classes
MOST_SQUARE = 8192  # the largest batch at which the rivals are given N x N matrices to hold
PEAK_LOOP = """
#include "cpu.h"
using namespace langguide::cpu;
volatile Vector opaque;
extern "C" int loop(int steps) {  // returns the operations in a step
  Vector sums[12], factor = opaque;
  for (Vector& sum : sums) sum = opaque;
  while (steps--)
    for (Vector& sum : sums) sum += factor * sum;
  for (Vector& sum : sums) opaque = sum;
  return 2 * 12 * kLanes;
}
"""


@dataclass(frozen=True)
class Case:
    loss: str
    rows: int
    width: int
    classes: int
    dtype: str = "float32"

    @property
    def paper(self) -> bool:
        return self.rows <= 128


PAPER_SHAPES = [
    ("alignment", 64, 512, 10),
    ("alignment", 128, 512, 100),
    ("alignment", 128, 2048, 200),
    ("gaussian", 128, 384, 10),
    ("gaussian", 64, 1024, 65),
    ("gaussian", 48, 1024, 200),
    ("gaussian", 64, 1024, 345),
]
QUICK_CASES = [
    *(Case(*shape) for shape in PAPER_SHAPES),
    Case("alignment", 8192, 512, 1000),
    Case("gaussian", 1024, 768, 1000),
]
MORE_CASES = [
    *(Case("alignment", rows, 512, 1000) for rows in (16384, 32768, 65536)),
    Case("gaussian", 4096, 384, 21841),
    *(Case(*shape, dtype="bfloat16") for shape in PAPER_SHAPES),
]
SURVEY = [  # the loss, N, D, E and K. An alignment loss with N classes has a text vector for each image
    ("alignment", 8, 64, 384, 4),
    ("alignment", 32, 4096, 4096, 1000),
    ("alignment", 200, 30, 50, 10),
    ("alignment", 256, 768, 768, 256),
    ("alignment", 512, 2048, 384, 100),
    ("alignment", 1024, 128, 1024, 10),
    ("alignment", 1024, 512, 512, 1024),
    ("alignment", 2048, 1024, 4096, 100),
    ("alignment", 4096, 512, 4096, 100),
    ("alignment", 4096, 256, 512, 4096),
    ("alignment", 8192, 128, 1024, 100),
    ("alignment", 16384, 32, 384, 2),
    ("gaussian", 1, 768, 768, 1000),
    ("gaussian", 8, 384, 384, 2),
    ("gaussian", 16, 1024, 1024, 10000),
    ("gaussian", 32, 4096, 4096, 100),
    ("gaussian", 256, 512, 512, 1000),
    ("gaussian", 512, 50, 50, 5000),
    ("gaussian", 8192, 384, 384, 10),
]


def plain_alignment(x: Tensor, labels: Tensor, gram: Tensor) -> Tensor:
    x = x.float()
    return F.mse_loss(F.normalize(x @ x.T), F.normalize(gram[labels[:, None], labels]))


def linear_alignment(x: Tensor, labels: Tensor, gram: Tensor) -> Tensor:
    """The op's own algorithm for large batches, left to autograd."""
    x = x.float()
    sums = x.new_zeros(len(gram), x.shape[1]).index_add(0, labels, x)
    counts = x.new_zeros(len(gram)).index_add(0, labels, x.new_ones(len(x)))
    gg = (x @ (x.T @ x) * x).sum(1)
    tt = (gram.square() @ counts)[labels]
    gt = ((gram @ sums)[labels] * x).sum(1)
    return 2 * (1 - gt * (gg * tt).rsqrt()).mean() / len(x)


def plain_gaussian(x: Tensor, labels: Tensor, table: Tensor) -> Tensor:
    z = TAU * F.normalize(x.float())
    logits = torch.cat([z, z * z / 2], 1) @ table.T
    return (logits.logsumexp(1) - (z * table[labels, : z.shape[1]]).sum(1)).mean()


def bfloat16_alignment(x: Tensor, labels: Tensor, gram: Tensor) -> Tensor:
    """The N x N form of bfloat16 features, with its products in bfloat16 and the rest in float32."""
    return F.mse_loss(F.normalize((x @ x.T).float()), F.normalize(gram[labels[:, None], labels]))


def bfloat16_gaussian(x: Tensor, labels: Tensor, table: Tensor, rounded: Tensor) -> Tensor:
    """With its products in bfloat16 and the rest in float32. `rounded` is the table in bfloat16."""
    z = TAU * F.normalize(x.float())
    logits = torch.cat([z, z * z / 2], 1).bfloat16() @ rounded.T
    return (logits.float().logsumexp(1) - (z * table[labels, : z.shape[1]]).sum(1)).mean()


@functools.cache
def class_text(classes: int) -> Tensor:
    """ExLG's vectors: of a bundled dataset's descriptions, or else of WordNet's, as ImageNet's classes get."""
    if classes in DESCRIBED:
        return embed_descriptions([texts[0] for _, texts in read_entries(BUILT_IN / f"{DESCRIBED[classes]}.json")])
    return embed_descriptions(list(wordnet_glosses().values())[:classes])


def gaussians(classes: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Stand-ins for `mean` and `var`, of realistic size."""
    mean = F.normalize(torch.randn(classes, width, device=device) + 0.5)
    return 0.9 * mean, torch.rand_like(mean) * 0.4 / width


def operations(case: Case) -> int:
    """The floating-point operations in the op's image-side products, counting half of a symmetric one."""
    if case.loss == "gaussian":
        return 8 * case.rows * case.width * case.classes
    return 3 * case.rows**2 * case.width if case.paper else 6 * case.rows * case.width**2


def peak_rate(device: torch.device) -> float:
    """Floating-point operations a second, at best: of multiply-adds in registers on a CPU, and of torch.mm on a GPU."""
    if device.type == "cuda":
        x = torch.randn(8192, 8192, device=device)
        return 2 * len(x) ** 3 / min(burst(lambda: x @ x, 1, device) for _ in range(20))
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        command = [*build.find_compiler(), "-std=c++20", "-shared", "-fPIC", *build.cpu_flags(), f"-I{build.SOURCES}"]
        subprocess.run([*command, "-xc++", "-", "-o", f"{folder}/peak.so"], input=PEAK_LOOP, text=True, check=True)
        loop = ctypes.CDLL(f"{folder}/peak.so").loop
        counts = [5_000_000] * threads

        def step() -> int:
            return sum(map(operator.mul, pool.map(loop, counts), counts))

        return step() / min(burst(step, 1, device) for _ in range(50))


def contenders(case: Case, device: torch.device, compiling: bool) -> tuple[dict[str, Step], dict[str, Errors]]:
    """Each one's forward and backward pass, and its errors."""
    x = torch.randn(case.rows, case.width, device=device, dtype=getattr(torch, case.dtype))
    labels = torch.randint(case.classes, (case.rows,), device=device)
    fused: nn.Module
    plain: Callable[..., Tensor]
    in_bfloat16: Callable[..., Tensor]
    if case.loss == "alignment":
        text = class_text(case.classes).to(device)
        table = text @ text.T
        fused = AlignmentLoss(text, backend="fused")
        exact = functools.partial(reference.alignment_loss, labels=labels, text=text)
        plain = plain_alignment
        in_bfloat16 = bfloat16_alignment
    else:
        mean, var = gaussians(case.classes, case.width, device)
        table = torch.cat([mean, var], 1)
        fused = GaussianTextLoss(mean, var, backend="fused")
        exact = functools.partial(reference.gaussian_loss, labels=labels, mean=mean, var=var)
        plain = plain_gaussian
        in_bfloat16 = functools.partial(bfloat16_gaussian, rounded=table.bfloat16())
    losses: dict[str, Loss] = {"fused": lambda x: fused(x, labels)}
    if case.rows <= MOST_SQUARE:
        losses["eager"] = lambda x: plain(x, labels, table)
    if case.loss == "alignment":
        losses["eager linear"] = lambda x: linear_alignment(x, labels, table)
    if case.dtype == "bfloat16":
        losses["eager bfloat16"] = lambda x: in_bfloat16(x, labels, table)
    if compiling and case.rows <= MOST_SQUARE:
        torch.compiler.reset()
        cheaper = linear_alignment if case.loss == "alignment" and not case.paper else plain
        compiled = torch.compile(cheaper, fullgraph=True, dynamic=False, options={"compile_threads": 1})
        losses["compile"] = lambda x: compiled(x, labels, table)

    steps = {name: with_backward(loss, x.detach().requires_grad_()) for name, loss in losses.items()}
    expected = with_backward(exact, x.double().requires_grad_())()
    errors = {name: relative_errors(step(), expected) for name, step in steps.items()}
    check_errors(case, errors, device)
    timed: dict[str, Step] = {**steps, "products": bare_products(case, x.float(), table)}
    if device.type == "cuda" and case.paper:
        timed |= {f"{name}, graph": captured(step) for name, step in steps.items()}
    return timed, errors


def with_backward(loss: Loss, x: Tensor) -> Callable[[], tuple[Tensor, Any]]:
    def step() -> tuple[Tensor, Any]:
        value = loss(x)
        value.backward()
        gradient = x.grad
        x.grad = None
        return value.detach(), gradient

    return step


def bare_products(case: Case, x: Tensor, table: Tensor) -> Step:
    """The matrix products alone, by torch.mm: the floor for anything fused around them."""
    if case.loss == "gaussian":
        query = torch.cat([x, x], 1)
        return lambda: query @ table.T @ table
    if case.paper:
        return lambda: x @ x.T @ x
    sums = x[: case.classes]
    return lambda: [(x @ (x.T @ x), table @ sums) for _ in range(2)]


def captured(step: Step) -> Step:
    """The step as a CUDA graph, which removes the cost of Python and of launching."""
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def relative_errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Errors:
    loss, gradient = (float((ours - exact).norm() / exact.norm()) for ours, exact in zip(found, expected))
    return {"loss": loss, "gradient": gradient}


def check_errors(case: Case, errors: dict[str, Errors], device: torch.device) -> None:
    tolerance = 1e-4 if device.type == "cpu" and case.dtype == "float32" else 1e-2  # bfloat16 or TF32
    for name, parts in errors.items():
        for part, error in parts.items():
            if not error < tolerance:
                raise UserError(f"the {part} of {name} differs from the reference by {error:.1e} on {case}")


def burst(step: Step, calls: int, device: torch.device) -> float:
    """Seconds a call."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def time_steps(steps: dict[str, Step], device: torch.device, seconds: float) -> dict[str, list[float]]:
    """Quartiles of each step's microseconds. They take turns in bursts, so that noise falls on all alike."""
    once = {name: burst(step, 1, device) for name, step in steps.items()}
    calls = {n: max(1, int(0.02 / burst(step, 5, device))) if once[n] < 0.02 else 1 for n, step in steps.items()}
    samples = {name: [once[name]] if once[name] > 1 else [] for name in steps}  # a slow step needs no warming
    slow = [name for name in steps if once[name] > 1]
    for name in slow:
        samples[name].append(burst(steps[name], 1, device))
    rounds = 0
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or rounds < 5:
        rounds += 1
        for name, step in steps.items():
            if name not in slow:
                samples[name].append(burst(step, calls[name], device))
    return {name: [1e6 * q for q in statistics.quantiles(s, method="inclusive")] for name, s in samples.items()}


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that one step holds from torch's allocator, gradient included, beyond its inputs and tables."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    profiled_peak(lambda: torch.empty(1))  # the profiler must first start on the main thread
    with ThreadPoolExecutor(1) as fresh:  # a new thread has none of the op's scratch memory yet, so it is counted
        return fresh.submit(profiled_peak, step).result()


def profiled_peak(step: Step) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))


def measure(case: Case, device: torch.device, seconds: float, compiling: bool) -> Record:
    note(f"{case.loss} {case.rows} x {case.width}, {case.classes} classes, {case.dtype}")
    steps, errors = contenders(case, device, compiling)
    return {
        **asdict(case),
        "paper": case.paper,
        "operations": operations(case),
        "bytes": {name: peak_bytes(steps[name], device) for name in errors},
        "errors": errors,
        "microseconds": time_steps(steps, device, seconds),
    }


def measure_fallback(shape: tuple[str, int, int, int, int], device: torch.device, seconds: float) -> Record:
    loss, rows, width, text_width, classes = shape
    note(f"{loss} {rows} x {width}, {classes} classes of width {text_width}, against the fallback")
    x = torch.randn(rows, width, device=device, requires_grad=True)
    labels = torch.randperm(max(rows, classes), device=device)[:rows] % classes
    mean, var = gaussians(classes, text_width, device)
    steps: dict[str, Any] = {}
    for backend in "fused", "torch":
        module = (
            AlignmentLoss(mean, backend=backend) if loss == "alignment" else GaussianTextLoss(mean, var, TAU, backend)
        )
        steps[backend] = with_backward(functools.partial(module, labels=labels), x)
    check_errors(
        Case(loss, rows, width, classes), {"fused": relative_errors(steps["fused"](), steps["torch"]())}, device
    )
    return {"shape": shape, "microseconds": time_steps(steps, device, seconds)}


def measure_training(device: torch.device, seconds: float) -> Record:
    """One SGD step of exlg+borlan on 128 images of 32 px and 100 classes, with each way to compute the text losses."""
    from common.model.backbones import build_backbone

    name = "resnet18" if device.type == "cuda" else "resnet18-quarter"
    note(f"a training step of {name}")
    backbone = build_backbone(name, image_size=32, pretrained=False)
    classifier = nn.Linear(backbone.width, 100)
    projector = nn.Linear(backbone.width, 1024)
    optimizer = torch.optim.SGD(nn.ModuleList([backbone, classifier, projector]).to(device).parameters(), lr=1e-3)
    images = torch.rand(128, 3, 32, 32, device=device)
    labels = torch.randint(100, (128,), device=device)
    text = class_text(100).to(device)
    mean, var = gaussians(100, 1024, device)
    fused = LanguageLoss(text, mean, var, "fused")
    gram = text @ text.T
    table = torch.cat([mean, var], 1)

    def step_with(text_losses: Callable[[Tensor, Tensor], tuple[Tensor, ...]]) -> Step:
        def step() -> None:
            features = backbone(images).mean(1)
            loss = sum(text_losses(features, projector(features)), F.cross_entropy(classifier(features), labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        step()
        return step

    steps = {
        "no text loss": step_with(lambda _, e: (0 * e.sum(),)),
        "eager": step_with(lambda f, e: (plain_alignment(f, labels, gram), plain_gaussian(e, labels, table))),
        "fused": step_with(lambda f, e: fused(f, e, labels)),
    }
    return {"backbone": name, "microseconds": time_steps(steps, device, 6 * seconds)}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, TF32 allowed"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "benchmarks", help="folder for the results")
    parser.add_argument(
        "--quick", action="store_true", help="fewer cases, shorter timings, and on a CPU no torch.compile"
    )
    parser.add_argument("--prepare", action="store_true", help="only cache the text, for a machine with no network")
    args = parser.parse_args()
    if args.device == "cuda":
        if not torch.cuda.is_available():
            raise UserError("--device cuda needs a GPU, and torch sees none")
        torch.set_float32_matmul_precision("high")  # tensor cores for every contender
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    torch.manual_seed(0)
    device = torch.device(args.device)
    seconds = 0.5 if args.quick else 1.5
    for case in QUICK_CASES:
        if case.loss == "alignment":
            class_text(case.classes)  # with no network and an empty cache, fail before any timing
    if args.prepare:
        return
    results: Record = {
        "command": f"python benchmarks/bench_losses.py --device {args.device}{' --quick' if args.quick else ''}",
        "hardware": hardware(device),
        "torch": torch.__version__,
        "peak": peak_rate(device),
        "cases": [],
    }
    path = args.out / f"losses-{args.device}.json"

    def save() -> str:
        write_json(path, results)
        write_plot(results, path.with_suffix(".png"))
        return write_table(results, path.with_suffix(".md"))

    for case in QUICK_CASES if args.quick else QUICK_CASES + MORE_CASES:
        compiling = not args.quick or (device.type == "cuda" and case.paper)
        results["cases"].append(measure(case, device, seconds, compiling))
        save()
    results["survey"] = [measure_fallback(shape, device, seconds / 2) for shape in SURVEY]
    save()
    results["training"] = measure_training(device, seconds)
    print(save())


if __name__ == "__main__":
    run_command(main)
