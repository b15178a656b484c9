"""Batches of uint8 images on the device, and the order they come in."""

import math
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..data import Images
from ..data.decode import CAN_FORK, in_threads
from ..system.errors import STOPS, UserError
from ..system.ranks import gather, shard, world_size

HOST_BYTES = 2 << 30  # the most that one set of images may take in main memory; on a GPU, a quarter of what is free
DECODE_AHEAD = 50_000  # more images than this are kept as they stream by, so that training starts at once


class Pixels(NamedTuple):
    """A batch that leaves a worker through its pipe, and arrives as a tensor. One sent as a tensor would need
    /dev/shm, which is 64 MB in a container."""

    array: np.ndarray

    def __reduce__(self) -> tuple:
        return torch.from_numpy, (self.array,)


class Reader(torch.utils.data.Dataset):
    def __init__(self, images: Images, size: int) -> None:
        self.images = images
        self.size = size

    def __getitem__(self, index: list[int]) -> np.ndarray:
        return self.images.read(index, self.size).numpy()


def stop_only_for_parent(worker: int) -> None:
    """A scheduler signals every process of a job. The workers must outlive that, until the loop has saved."""

    def wait() -> None:
        while signal.sigwaitinfo(STOPS).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    threading.Thread(target=wait, daemon=True).start()


def streamed(images: Images, size: int, order: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
    """The images of each tensor of row numbers in `order`, decoded ahead by DataLoader workers or by threads."""
    if not CAN_FORK:
        return (batch.to(device) for batch in in_threads(lambda index: images.read(index.tolist(), size), order))
    loader = DataLoader(
        Reader(images, size),
        sampler=[index.tolist() for index in order],
        batch_size=None,
        collate_fn=Pixels,  # type: ignore[arg-type]
        num_workers=min(16, torch.get_num_threads() * world_size(), os.cpu_count() or 1),
        worker_init_fn=stop_only_for_parent,
        multiprocessing_context="fork",
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the global one
    )
    return (batch.to(device, non_blocking=True) for batch in loader)


class Feed:
    """Images as batches. They sit on the device if they fit, and otherwise stream through DataLoader workers."""

    def __init__(self, images: Images, size: int, device: torch.device, rows: Tensor | None = None) -> None:
        self.images = images
        self.size = size
        self.device = device
        self.labels = images.labels.to(device)
        on_gpu = device.type == "cuda" and world_size() == 1  # ranks must agree on what streams
        room = torch.cuda.mem_get_info(device)[0] // 4 if on_gpu else HOST_BYTES
        fits = len(images) * 3 * size * size <= room
        if rows is None and fits and len(images) <= DECODE_AHEAD:
            rows = images.pixels(size).to(device)
        self.missing = torch.full((len(images),), rows is None)
        if rows is None and fits:
            rows = torch.empty(len(images), 3, size, size, dtype=torch.uint8, device=device)
        self.rows = rows

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, order: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The images and labels of each tensor of row numbers in `order`."""
        if not order:
            return
        on_device = torch.cat(list(order)).to(self.device).split([len(index) for index in order])
        if self.rows is not None and not self.missing.any():
            yield from ((self.rows.index_select(0, index), self.labels[index]) for index in on_device)
            return
        shards = streamed(self.images, self.size, [shard(index) for index in order], self.device)
        for host_index, index, batch in zip(order, on_device, shards):
            batch = gather(batch, len(index))
            if self.rows is not None:
                self.rows[index] = batch
                self.missing[host_index] = False
            yield batch, self.labels[index]

    def in_order(self, most: int = 4096) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of up to `most` images, and of no more than fill a GPU or suit a CPU's cache."""
        if self.rows is None or self.rows.ndim > 2:
            pixels = 1 << (17 if self.device.type == "cpu" else 21)
            most = min(most, max(8, pixels // self.size**2))
        return self.batches(torch.arange(len(self)).split(most))


def shuffled(count: int, batch_size: int, *seed: int, short_last: bool = False) -> list[Tensor]:
    """One pass in random order. A last batch with under two images a process is dropped, as BatchNorm needs two.

    One that is under half full is filled with the first images of the pass, unless `short_last`. A step on a few
    images is so noisy that it can undo the epoch's work, and ExLG's loss also grows as the batch shrinks.
    """
    order = torch.from_numpy(np.random.default_rng(seed).permutation(count))
    batches = [index for index in order.split(batch_size) if len(index) >= 2 * world_size()]
    if not batches:
        raise UserError(f"a batch needs {2 * world_size()} images: there are {count}, with --batch-size {batch_size}")
    if len(batches[-1]) < batch_size / 2 and not short_last:
        batches[-1] = torch.cat([batches[-1], order])[: min(batch_size, count)]
    return batches


def steps_in_epoch(count: int, batch_size: int) -> int:
    return len(shuffled(count, batch_size, 0))


def cycled(count: int, batch_size: int, steps: int, *seed: int) -> list[Tensor]:
    """`steps` full batches, from as many random passes as that takes."""
    rng = np.random.default_rng(seed)
    passes = math.ceil(steps * batch_size / count)
    order = np.concatenate([rng.permutation(count) for _ in range(passes)])
    return list(torch.from_numpy(order[: steps * batch_size]).split(batch_size))
