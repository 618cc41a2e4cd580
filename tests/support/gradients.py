"""Checks a network's gradients against central differences of its function, run eagerly in float64."""

import numpy as np

import fastconv as fc


def leaves(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def mapped(function, tree):
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return (
        type(tree)(mapped(function, item) for item in tree)
        if isinstance(tree, tuple | list)
        else function(tree)
    )


def is_float(leaf):
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind == "f"


def check_gradients(function, *args, network=None, step=1e-6):
    """Along a random direction of each argument in turn."""
    rng, network = np.random.default_rng(1), network or fc.Network(function)
    y, backward = fc.vjp(network, *args)
    for found, expected in zip(leaves(y), leaves(function(*args)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10)
    dy = mapped(lambda own: rng.standard_normal(np.shape(own)) if is_float(own) else None, y)
    gradients = backward(dy)

    def moved(leaf, by):
        result = function(*mapped(lambda own: own + by if own is leaf else own, args))
        return sum((a * b).sum() for a, b in zip(leaves(result), leaves(dy), strict=True) if b is not None)

    for i, (leaf, gradient) in enumerate(zip(leaves(args), leaves(gradients), strict=True)):
        if not is_float(leaf):
            assert gradient is None
            continue
        assert (gradient.shape, gradient.dtype) == (leaf.shape, leaf.dtype.newbyteorder("="))
        direction = rng.standard_normal(leaf.shape)
        slope = (moved(leaf, step * direction) - moved(leaf, -step * direction)) / (2 * step)
        scale = 1 + np.sqrt(np.square(gradient).sum())
        assert abs((gradient * direction).sum() - slope) <= 2e-6 * scale, f"leaf {i}"
    return gradients
