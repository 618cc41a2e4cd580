"""The public names."""

import fastconv.ops as ops
from fastconv._api import conv_vjp as _conv_vjp  # noqa: F401
from fastconv._api.batch_norm import fold_batch_norm
from fastconv._api.chain import Chain
from fastconv._api.conv import conv, conv_transpose
from fastconv._api.explain import explain, tune
from fastconv._api.gradients import conv_backward_data, conv_backward_weights
from fastconv._api.info import show_config
from fastconv._api.layers import Conv, ConvTranspose
from fastconv._api.nn.batch_norm import batch_norm
from fastconv._api.nn.linear import Linear, linear, matmul
from fastconv._api.nn.norm import group_norm, layer_norm, log_softmax, softmax
from fastconv._api.nn.resize import resize
from fastconv._api.pool import avg_pool, max_pool
from fastconv._api.rnn import gru, lstm, rnn
from fastconv._api.rnn_layers import GRU, LSTM, RNN
from fastconv._api.stream.state import StreamState
from fastconv._api.vjp import vjp
from fastconv._core.machine import available_isas
from fastconv._core.quantized import Quantized
from fastconv._core.settings import config_context, get_config, set_config
from fastconv._core.version import VERSION as __version__
from fastconv._network import Network

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Chain",
    "Conv",
    "ConvTranspose",
    "Linear",
    "Network",
    "Quantized",
    "StreamState",
    "__version__",
    "available_isas",
    "avg_pool",
    "batch_norm",
    "config_context",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "explain",
    "fold_batch_norm",
    "get_config",
    "group_norm",
    "gru",
    "layer_norm",
    "linear",
    "log_softmax",
    "lstm",
    "matmul",
    "max_pool",
    "ops",
    "resize",
    "rnn",
    "set_config",
    "show_config",
    "softmax",
    "tune",
    "vjp",
]

# A pickled function names the package, so the process that loads it imports this module, and with it
# registers every op and gradient.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = "fastconv"
