"""Plain NumPy twins of fastconv's functions, to check results against.

Each takes the arguments of its namesake, ignores `method` and `workers`, computes in float64 and rounds
once. Nothing here imports the rest of fastconv, so the two cannot share a fault.
"""

from ._conv import conv, conv_backward_data, conv_backward_weights, conv_transpose, fold_batch_norm
from ._pool import avg_pool, max_pool
from ._post import apply_post
from ._recurrent import gru, lstm, rnn
from ._vjp import vjp

__all__ = [
    "apply_post",
    "avg_pool",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "fold_batch_norm",
    "gru",
    "lstm",
    "max_pool",
    "rnn",
    "vjp",
]
