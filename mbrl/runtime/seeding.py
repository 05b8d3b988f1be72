"""Scoped seeding of torch's global generators, which layers and users' code sample from."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def fork_global_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` within a block, and then restore them."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
