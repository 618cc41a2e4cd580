"""The same values in different memory orders."""

import numpy as np

ORDERS = ["first", "last", "strided"]


def in_memory(x, order):
    """The values of channels-first `x` in another memory order. Strided ones lie amid NaN."""
    if order == "last":
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    if order == "strided":
        room = np.full([2 * size + 1 for size in x.shape], np.nan, x.dtype)
        view = room[(slice(1, None, 2),) * x.ndim][..., ::-1]
        view[...] = x
        return view
    return x
