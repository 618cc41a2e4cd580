"""`fold_batch_norm`."""

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.inputs import as_array
from fastconv._core import checks
from fastconv._core.dtypes import Array, common_type


def fold_batch_norm(
    w: ArrayLike,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    transposed: bool = False,
    groups: int | None = None,
) -> tuple[Array, Array]:
    """Merge a batch norm, as it runs at inference, into the convolution before it.

    Parameters
    ----------
    w : array_like
        ``(K, C // groups, *kernel)``, as for `conv`; with `transposed`, ``(C, K // groups, *kernel)``.
    bias : array_like or None
        ``(K,)``.
    mean, var : array_like
        The running statistics, each ``(K,)``.
    gamma, beta : array_like, optional
        The learned scale and shift, each ``(K,)``.
    eps : float
        Added to `var`.
    transposed : bool
        Whether `w` is for `conv_transpose`.
    groups : int, optional
        That of a transposed convolution. By default it follows from the size of `mean`.

    Returns
    -------
    w, bias : ndarray
        New arrays of the type of `w` (float64 for integers), worked out in float64.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.fold_batch_norm([[[2.0]]], None, mean=[1.0], var=[4.0], eps=0)
    (array([[[1.]]]), array([-0.5]))
    """
    w = as_array("w", w)
    if w.ndim < 2:
        raise ValueError(f"w must be (K, C // groups, *kernel), got shape {w.shape}")
    transposed = checks.flag("transposed", transposed)
    if groups is None:
        groups = max(1, as_array("mean", mean).size // max(1, w.shape[1])) if transposed else 1
    if len(w) % checks.integer("groups", groups, 1):
        raise ValueError(f"groups={groups} does not divide axis 0 of w, which has shape {w.shape}")
    channels = w.shape[1] * groups if transposed else len(w)

    def per_channel(name: str, value: ArrayLike) -> Array:
        array = as_array(name, value)
        if array.shape != (channels,):
            raise ValueError(
                f"{name} has shape {array.shape} but w has {channels} output channels; pass ({channels},)"
            )
        return array.astype(np.float64)

    margin = as_array("eps", eps)
    if margin.ndim or not margin >= 0:
        raise ValueError(f"eps must be one number that is not negative, got {eps!r}")
    spread = per_channel("var", var) + margin
    if (spread <= 0).any():
        raise ValueError(f"var + eps must be positive, got {spread.min()}; check the order of mean and var")
    dtype = common_type(w.dtype)
    with np.errstate(all="ignore"):
        scale = (1 if gamma is None else per_channel("gamma", gamma)) / np.sqrt(spread)
        shift = ((0 if bias is None else per_channel("bias", bias)) - per_channel("mean", mean)) * scale
        shift += 0 if beta is None else per_channel("beta", beta)
        factors = scale.reshape(groups, -1).repeat(len(w) // groups, 0) if transposed else scale[:, None]
        scaled = w.astype(np.float64) * factors.reshape(*factors.shape, *(1,) * (w.ndim - 2))
        return scaled.astype(dtype), shift.astype(dtype)
