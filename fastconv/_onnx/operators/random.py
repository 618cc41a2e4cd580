"""Operators that draw random numbers. With a seed, each load of a model gives the same series of results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.dtypes import BOOL, Array
from fastconv._onnx.files import dtype_of
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor


def _generator(c: Context, seed: float | None) -> np.random.Generator:
    c.graph.is_repeatable = False
    if c.node.kept is None:
        c.node.kept = np.random.default_rng(None if seed is None else int(np.float64(seed).view(np.uint64)))
    generator: np.random.Generator = c.node.kept
    return generator


@operator("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", folds=False)
def draw(
    c: Context,
    like: Tensor = None,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
    **law: float,
) -> Tensor:
    result, generator = dtype_of(dtype) if dtype else like.dtype, _generator(c, seed)
    like = c.expanded(np.zeros((), BOOL), shape if like is None else like.shape)
    real: Any = np.float64 if result.itemsize == 8 else np.float32

    def drawn(a: Array) -> Any:
        if "mean" in law:
            return generator.standard_normal(a.shape, real) * law["scale"] + law["mean"]
        return generator.random(a.shape, real) * (law["high"] - law["low"]) + law["low"]

    return c.host(drawn, [like], (like.shape, result), folds=False)


@operator("Bernoulli", folds=False)
def bernoulli(c: Context, x: Tensor, dtype: int = 0, seed: float | None = None) -> Tensor:
    generator, spec = _generator(c, seed), (x.shape, dtype_of(dtype) if dtype else x.dtype)
    return c.host(lambda a: generator.random(a.shape) < a, [x], spec, folds=False)


@operator("Multinomial", folds=False)
def multinomial(c: Context, x: Tensor, dtype: int, sample_size: int, seed: float | None = None) -> Tensor:
    generator, (batch, _) = _generator(c, seed), x.shape

    def drawn(logits: Array) -> Any:
        sums = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64).cumsum(1)
        rows = [np.searchsorted(row, generator.random(sample_size) * row[-1], "right") for row in sums]
        return np.reshape(rows, (len(sums), sample_size))

    return c.host(drawn, [x], ((batch, sample_size), dtype_of(dtype)), folds=False)


@operator("Dropout", steering=slice(2, 3), folds=False)
def dropout(
    c: Context, x: Tensor, ratio: Tensor = None, training: Tensor = None, seed: int | None = None
) -> Tensor:
    mask_type = BOOL if c.node.version >= 10 else x.dtype
    if training is None or not c.array(training).item():
        return x, c.expanded(np.ones((), mask_type), x.shape)
    if c.node.kept is None:  # ONNX's own tests draw from this generator
        c.node.kept = np.random.RandomState(None if seed is None else seed % (1 << 32))
    generator, c.graph.is_repeatable = c.node.kept, False

    def dropped(a: Array, share: Array | None) -> tuple[Array, Array]:
        lost = 0.5 if share is None else float(share.item())
        if not 0 <= lost < 1:
            raise ValueError(f"ratio must be at least 0 and below 1, got {lost}")
        mask = generator.uniform(0, 1, a.shape) >= lost
        return mask * a / (1 - lost), mask

    return c.host(dropped, [x, ratio], (x.shape, x.dtype), (x.shape, BOOL), folds=False)
