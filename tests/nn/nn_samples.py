"""Arrays in any memory order, and post-ops for them."""

import numpy as np

import fastconv as fc


def laid_out(rng, values, spaced=None):
    """The same values with their dimensions in a random order in memory. `spaced` ones lie amid NaN."""
    values = np.asarray(values)
    order = rng.permutation(values.ndim) if rng.random() < 0.6 else np.arange(values.ndim)
    spaced = rng.random() < 0.3 if spaced is None else spaced
    steps = [int(rng.choice([1, 1, 2, -1])) if spaced else 1 for _ in order]
    shape = [values.shape[i] for i in order]
    room = np.full([abs(s) * n + spaced for s, n in zip(steps, shape, strict=True)], np.nan, values.dtype)
    view = room[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, shape), ...)]
    view = view.transpose(np.argsort(order))
    view[...] = values
    return view


def normal(rng, shape, dtype="float32"):
    return laid_out(rng, rng.standard_normal(shape).astype(dtype))


def some_shape(rng, ndim, most=60_000):
    """Its sizes lie on both sides of the lanes, the tiles and the pieces."""
    sizes = [1, 2, 3, 4, 7, 16, 17, 40, 64, 70, 300, 5000]
    shape = [int(rng.choice(sizes)) for _ in range(ndim)]
    while np.prod(shape) > most:
        shape[rng.integers(ndim)] = int(rng.integers(1, 5))
    return tuple(shape)


def some_post(rng, shape, channel_axis):
    operand = normal(rng, [size if rng.random() < 0.7 else 1 for size in shape])
    channels = shape[channel_axis] if shape else 1
    per_channel = fc.ops.linear(*rng.standard_normal((2, channels))) if shape else "abs"
    return [None, None, "relu", [fc.ops.add(operand), "relu"], [per_channel, "tanh"]][rng.integers(5)]


def some_out(rng, shape, dtype):
    return laid_out(rng, np.full(shape, np.nan, dtype)) if rng.random() < 0.3 else None


def tolerance(dtype):
    bound = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}[np.dtype(dtype).name]
    return {"rtol": bound, "atol": bound}
