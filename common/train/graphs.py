"""Replaying a training step as a CUDA graph: one launch in place of some hundreds."""

from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

WARM_UP = 3  # plain steps before a capture. They compile, choose cuDNN's algorithms and make the optimiser's state


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def as_cuda_graph(step: Callable[..., None], generators: Iterable[torch.Generator]) -> Callable[..., None]:
    """`step(*tensors)`, with a graph for each set of shapes that keeps recurring.

    A replay runs no Python, so `step` must keep all its state in tensors on the GPU, and draw from `generators` alone.
    """
    side = torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()  # nothing outlives a step, so one pool serves all
    seen: Counter[tuple] = Counter()
    graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def warm_up(batch: tuple[Tensor, ...]) -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(*batch)
        torch.cuda.current_stream().wait_stream(side)

    def capture(batch: tuple[Tensor, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        graph = torch.cuda.CUDAGraph()
        inputs = [tensor.clone() for tensor in batch]
        if torch.__version__ < "2.14":  # later ones find the generators themselves
            for generator in generators:
                graph.register_generator_state(generator)
        with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):  # a loader may be pinning memory
            step(*inputs)
        return graph, inputs

    def run(*batch: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in batch)
        seen[shapes] += 1
        if seen[shapes] <= WARM_UP:
            return warm_up(batch)
        if shapes not in graphs:
            graphs[shapes] = capture(batch)
        graph, inputs = graphs[shapes]
        for held, tensor in zip(inputs, batch):
            held.copy_(tensor)
        graph.replay()

    return run
