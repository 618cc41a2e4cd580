"""Inputs and weights that transforms would spoil, and the error of each output in its own window."""

import numpy as np

import fastconv as fc
from fastconv import _kernels, reference

#: Of the same pass on the sizes of its arguments.
OWN_WINDOW = {"float32": 1e-4, "float64": 1e-11}


def _patch(rng, x):
    """A random box of pixels."""
    ends = [sorted(rng.choice(size + 1, 2, replace=False)) for size in x.shape[2:]]
    return tuple(slice(*pair) for pair in ends)


def _along(rng, x, values):
    """`values` of a ramp from 0 to 1 along one spatial axis."""
    axis = rng.integers(2, x.ndim)
    return values(np.linspace(0, 1, x.shape[axis])).reshape(-1, *[1] * (x.ndim - 1 - axis))


def hole(rng, x):
    x[(..., *_patch(rng, x))] = 0


def shallow_hole(rng, x):
    x[(..., *_patch(rng, x))] *= 10 ** -rng.uniform(0.5, 6)


def hole_in_some_channels(rng, x):
    x[(slice(None), slice(rng.integers(1, x.shape[1] + 1)), *_patch(rng, x))] = 0


def fill_value(rng, x):
    x[(..., *_patch(rng, x))] = rng.choice([-9999, 1e20, -1e33])


def hot_pixels(rng, x):
    for _ in range(3):
        x[(..., *rng.integers(x.shape[2:]))] *= 10 ** rng.uniform(0.5, 9)


def hot_elements(rng, x):
    x.flat[rng.integers(x.size, size=6)] = 10 ** rng.uniform(1, 9, 6)


def fade(rng, x):
    x *= _along(rng, x, lambda ramp: 10 ** (-rng.uniform(2, 14) * ramp))


def sparse(rng, x):
    x *= rng.random(x.shape) < 10 ** -rng.uniform(0.3, 3)


def sparse_pixels(rng, x):
    x *= rng.random(x.shape[2:]) < 10 ** -rng.uniform(0.2, 2)


def one_hot(rng, x):
    x[...] = x == x.max(axis=1, keepdims=True)


def stuffed(rng, x):
    x[..., 1::2] = 0


def heavy_tails(rng, x):
    x *= np.exp(rng.uniform(1, 4) * rng.standard_normal(x.shape))


def channel_scales(rng, x):
    x *= 10 ** rng.uniform(-4, 4, (x.shape[1], *[1] * (x.ndim - 2)))
    hole_in_some_channels(rng, x)


def ordinary(rng, x):
    pass


def masked_taps(rng, w):
    w.reshape(*w.shape[:2], -1)[..., (w[0, 0].size + 1) // 2 :] *= rng.choice([0, 1e-6, 1e-3])


def decaying_taps(rng, w):
    w *= _along(rng, w, lambda ramp: 10 ** (-rng.uniform(0.5, 8) * ramp))


def pruned(rng, w):
    w *= rng.random(w.shape) < rng.uniform(0.1, 0.95)


def block_diagonal(rng, w):
    rows, columns = (np.arange(count) * 2 // count for count in w.shape[:2])
    w[rows[:, None] != columns] *= rng.choice([0, 1e-6, 1e-3])


def near_identity(rng, w):
    w *= rng.choice([0, 1e-6, 1e-3, 1e-2])
    w[(np.arange(len(w)), np.arange(len(w)) % w.shape[1], *np.array(w.shape[2:]) // 2)] = 0.9


def one_odd_filter(rng, w):
    masked_taps(rng, w[-1:])


def scaled_channels(rng, w):
    for axis in (0, 1):
        w *= 10 ** rng.uniform(-4, 4, (w.shape[axis], *[1] * (w.ndim - 1 - axis)))


#: Each changes an (N, C, ...) array in place.
INPUTS = (
    *(ordinary, hole, shallow_hole, hole_in_some_channels, fill_value, hot_pixels, hot_elements, fade),
    *(sparse, sparse_pixels, one_hot, stuffed, heavy_tails, channel_scales),
)
WEIGHTS = (
    *(ordinary, masked_taps, decaying_taps, pruned, block_diagonal, near_identity, one_odd_filter),
    scaled_channels,
)


def drawn(rng, like, change):
    """Values of either sign, positive ones or a constant, after `change`, lying in memory as `like` does."""
    values = [rng.standard_normal(like.shape), rng.random(like.shape), np.full(like.shape, 0.7)][
        rng.integers(3)
    ]
    change(rng, values)
    result = np.empty_like(like)
    result[...] = values
    return result


def own_window_error(name, first, second, *shape, method="auto", **options):
    """The largest error of a pass, as a share of the same pass on the sizes of its two arrays."""
    wide = first.astype("d"), second.astype("d")
    results = (
        getattr(fc, name)(first, second, *shape, method=method, **options),
        getattr(reference, name)(*wide, *shape, **options),
        getattr(reference, name)(*map(np.abs, wide), *shape, **options),
    )
    got, right, size = (result[0] if isinstance(result, tuple) else result for result in results)
    return (np.abs(got - right) / np.maximum(size, 1e-300)).max()


def summed_directly(dtype="float32"):
    """How many elements Winograd's guards have had summed directly so far."""
    isa = fc.explain(fc.conv, np.ones((1, 1)), np.ones((1, 1, 1))).isa
    modules = [_kernels.load(f"winograd/{name}", isa, dtype) for name in ("forward", "audit_loops")]
    return sum(module.summed_directly() for module in modules)
