"""Tells whether memory has changed, by reading it once and without a copy of it."""

import os
from collections.abc import Sequence
from functools import cache

import numpy as np

from fastconv._core import settings
from fastconv._core.dtypes import Array
from fastconv._core.machine import with_threads
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.threads import useful_threads
from fastconv._kernels.calls.program import Program
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._solvers.builder import Builder

_TASK_BYTES = 128 << 10
_BYTES_PER_CYCLE = 8


@cache
def _key(size: int) -> Array:
    key = aligned_bytes(size)
    key[:] = np.frombuffer(os.urandom(size), np.uint8)
    return key


def digester(addresses: Sequence[int], sizes: Sequence[int], threads: int) -> Program:
    """A program that digests so many bytes at each address. They must be readable whenever it runs.

    The key is drawn at random in each process. Over that draw, any one change leaves the digest as it was
    with a probability of at most 2**-64.
    """
    program = Builder.alone(with_threads(settings.current_machine(), threads), False)
    module = program.module("primitives/digest", "float32")
    most = module.BLOCK_BYTES
    starts = [
        np.arange(at, at + size, most, dtype=np.intp) for at, size in zip(addresses, sizes, strict=True)
    ]
    firsts, ends = np.concatenate(starts), np.repeat(np.add(addresses, sizes), list(map(len, starts)))
    blocks = np.stack([firsts, np.minimum(ends - firsts, most)], 1).astype(np.intp)
    cuts = np.searchsorted(blocks[:, 1].cumsum(), np.arange(0, sum(sizes), _TASK_BYTES))
    tasks = np.append(cuts, len(blocks)).astype(np.intp)
    digest = Value.new(TensorSpec.dense(blocks.shape, np.dtype(np.uint64)))
    workers = min(len(cuts), useful_threads(sum(sizes) / _BYTES_PER_CYCLE, program.machine))
    args = [*map(Value.of, (blocks, tasks, _key(module.KEY_BYTES))), digest]
    program.step(module.kernel(), args, len(cuts), workers=workers)
    program.graph.results = (digest,)
    return program.finish()
