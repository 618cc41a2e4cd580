"""The recurrent functions: `rnn`, `lstm` and `gru`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.explain import explainable_with_backward
from fastconv._api.rnn_calls import call, gru_cell, plain_cell
from fastconv._api.rnn_dropout import layer_by_layer
from fastconv._api.rnn_gradients import recurrent_vjp
from fastconv._api.vjp import vjp_of
from fastconv._core import checks
from fastconv._core.dtypes import Array

LstmState = tuple[ArrayLike | None, ArrayLike | None]


def _run(dropout: object, rng: object, *arguments: Any) -> tuple[Any, Any]:
    if chance := checks.fraction("dropout", dropout):
        return layer_by_layer(chance, rng, *arguments)
    return call(*arguments)


@explainable_with_backward
def rnn(
    x: ArrayLike,
    weights: Mapping[str, Any],
    state: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    dropout: float = 0.0,
    rng: "np.random.Generator | int | None" = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """Run a plain recurrent network: ``h' = activation(W x + U h + b)``.

    Parameters
    ----------
    x, weights, lengths, batch_first, reverse, merge, prefix, dropout, rng, method, workers
        As in `lstm`. The weights have one gate, and neither projection nor peepholes.
    state : array_like, optional
        The initial `h`, ``(layers * directions, N, hidden)``. The default is zeros.
    activation : {"tanh", "relu", "sigmoid"}

    Returns
    -------
    y : ndarray
        The last layer's `h` at each step, laid out as `x` is.
    h : ndarray
        The state after each sample's last step.

    Examples
    --------
    >>> import fastconv as fc
    >>> weights = {"weight_ih": [[1.0]], "weight_hh": [[2.0]]}
    >>> y, h = fc.rnn([[1.0], [1.0], [1.0]], weights, activation="relu")
    >>> y.ravel()
    array([1., 3., 7.])
    """
    options = batch_first, reverse, merge, prefix, method, workers
    return _run(dropout, rng, plain_cell(activation), x, weights, state, None, lengths, *options)


@explainable_with_backward
def lstm(
    x: ArrayLike,
    weights: Mapping[str, Any],
    state: LstmState | None = None,
    *,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    dropout: float = 0.0,
    rng: "np.random.Generator | int | None" = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Run a long short-term memory network.

    Parameters
    ----------
    x : array_like
        ``(T, N, inputs)``; ``(N, T, inputs)`` with `batch_first`; or ``(T, inputs)``. It may be `Quantized`.
    weights : mapping
        Arrays under PyTorch's names, with the gates in the order i, f, g, o: ``weight_ih_l0`` and
        ``weight_hh_l0``, and optionally ``bias_ih_l0``, ``bias_hh_l0``, ``weight_hr_l0`` (a projection
        of `h`) and ``weight_peephole_l0`` (i, f, o). The keys give the number of layers, and keys that
        end in ``_reverse`` make the network bidirectional. A single layer may drop ``_l0``.
    state : pair of array_like, optional
        The initial ``(h, c)``, each ``(layers * directions, N, size)``, less ``N`` where `x` has none.
        The default is zeros. If `h` is `Quantized`, every later `h` is rounded as it is, and so is `y`.
    lengths : array_like of int, optional
        The steps of each sample, from 0 to ``T``. Later steps are not read, and are zero in `y`.
    batch_first : bool
        Whether the samples are the first axis of `x` and `y`. The state is not affected.
    reverse : bool
        Run a network of one direction from each sample's last step to its first.
    merge : {"concat", "sum"}
        How two directions are joined after every layer.
    prefix : str
        Only keys that start with it are read.
    dropout : float
        For training: the chance that an output of any layer but the last is zeroed. The others are
        divided by ``1 - dropout``.
    rng : numpy.random.Generator or int, optional
        Draws the masks of `dropout`. The default is a fresh generator.
    method : {"auto", "direct", "rnn_merged", "rnn_fused"}
        The solver.
    workers : int, optional
        Threads; negative counts back from all usable CPUs. The result does not depend on it.

    Returns
    -------
    y : ndarray
        The last layer's `h` at each step, laid out as `x` is, in the common type of `x` and the matrices.
    (h, c) : pair of ndarray
        The state after each sample's last step.

    Notes
    -----
    Each call packs the weights anew, which can take longer than a few steps do. `LSTM` packs them once.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> weights = {"weight_ih_l0": np.ones((4 * 8, 3)), "weight_hh_l0": np.ones((4 * 8, 8))}
    >>> y, (h, c) = fc.lstm(np.ones((5, 2, 3)), weights, lengths=[5, 2])
    >>> y.shape, h.shape
    ((5, 2, 8), (1, 2, 8))
    """
    options = batch_first, reverse, merge, prefix, method, workers
    return _run(dropout, rng, "lstm", x, weights, state, None, lengths, *options)


@explainable_with_backward
def gru(
    x: ArrayLike,
    weights: Mapping[str, Any],
    state: ArrayLike | None = None,
    attention: ArrayLike | None = None,
    *,
    linear_before_reset: bool = True,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    dropout: float = 0.0,
    rng: "np.random.Generator | int | None" = None,
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """Run a network of gated recurrent units, with attention if it is given (AUGRU).

    Parameters
    ----------
    x, weights, lengths, batch_first, reverse, merge, prefix, dropout, rng, method, workers
        As in `lstm`. The gates are in the order r, z, n, and there are neither projection nor peepholes.
    state : array_like, optional
        The initial `h`, ``(layers * directions, N, hidden)``. The default is zeros.
    attention : array_like, optional
        Shaped as `x` less its last axis. In every layer the update gate becomes ``(1 - attention) * z``.
    linear_before_reset : bool
        True applies the reset gate after the state product, as PyTorch does. False applies it to `h`
        first, which is ONNX's default.

    Returns
    -------
    y : ndarray
        The last layer's `h` at each step, laid out as `x` is.
    h : ndarray
        The state after each sample's last step.

    Examples
    --------
    >>> import fastconv as fc
    >>> weights = {"weight_ih": [[0.0]] * 3, "weight_hh": [[0.0]] * 3}
    >>> y, h = fc.gru([[1.0], [1.0]], weights, [[8.0]])
    >>> y.ravel()
    array([4., 2.])
    """
    options = batch_first, reverse, merge, prefix, method, workers
    return _run(dropout, rng, gru_cell(linear_before_reset), x, weights, state, attention, lengths, *options)


@vjp_of(rnn)
def _record_rnn(*args: Any, activation: str = "tanh", **options: Any) -> Any:
    return recurrent_vjp(plain_cell(activation), *args, **options)


@vjp_of(gru)
def _record_gru(*args: Any, linear_before_reset: bool = True, **options: Any) -> Any:
    return recurrent_vjp(gru_cell(linear_before_reset), *args, **options)


vjp_of(lstm)(partial(recurrent_vjp, "lstm"))
