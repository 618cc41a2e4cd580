"""Plain NumPy twins of fastconv's functions, to check results against.

Each takes the arguments of its namesake, ignores `method` and `workers`, computes in float64 and rounds
once. Nothing here imports the rest of fastconv, so the two cannot share a fault.
"""

from ._conv import conv, conv_backward_data, conv_backward_weights, conv_transpose, fold_batch_norm
from ._nn import batch_norm, group_norm, layer_norm, linear, log_softmax, matmul, softmax
from ._pool import avg_pool, max_pool
from ._post import apply_post
from ._recurrent import gru, lstm, rnn
from ._resize import resize
from ._vjp import vjp

__all__ = [
    "apply_post",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "fold_batch_norm",
    "group_norm",
    "gru",
    "layer_norm",
    "linear",
    "log_softmax",
    "lstm",
    "matmul",
    "max_pool",
    "resize",
    "rnn",
    "softmax",
    "vjp",
]
