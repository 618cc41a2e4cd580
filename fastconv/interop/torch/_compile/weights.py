"""Keeps a piece's weights packed and folded for as long as their bytes stay the same.

No counter of PyTorch's sees a write through `.data` or NumPy, so each call digests the weights. That reads
them once, and costs several times less than packing them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import fastconv as fc
from fastconv._api.tracing.tracer import Tracer
from fastconv._graph.values import Value
from fastconv._kernels.calls.program import Program, view_at
from fastconv._solvers.digests import digester
from fastconv.interop.torch._tensors import type_of

#: Compiling for new weights takes about as long as so many calls gain by it.
STEADY_CALLS = 32
#: Weights that changed so often, each time before they were steady, are compiled again only once they are.
MOST_WASTED = 3


def _constant(tensor: Tensor) -> Value:
    """It owns nothing. It is read only in calls whose own tensor has this address and these bytes."""
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    dtype: Any = type_of(tensor.dtype)
    return Value.of(view_at(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, None))


def _with_constants(function: Callable[..., Any], constants: Sequence[Value], *inputs: Any) -> Any:
    recorder = next(own.recorder for own in inputs if type(own) is Tracer)
    return function(*inputs, *(Tracer(recorder, value).frozen() for value in constants))


class _Version:
    """Weights at certain addresses, with certain bytes."""

    def __init__(self, addresses: list[int], digester: Program, digest: bytes, wasted: int) -> None:
        self.addresses, self.digester, self.digest, self.wasted = addresses, digester, digest, wasted
        self.calls = 0
        self.network: fc.Network | None = None


class Prepared:
    """`function` takes the inputs and then the weights, which are dense and always have the same layouts."""

    def __init__(self, function: Callable[..., Any], workers: int) -> None:
        self._function, self._workers = function, workers
        #: By the first weight, since modules of one class share a graph. A version goes with its module.
        self._versions = WeakIdKeyDictionary()

    def network(self, weights: Sequence[Tensor]) -> fc.Network | None:
        """One that takes only the inputs. None if the weights change too often for that to pay."""
        addresses, version = list(map(Tensor.data_ptr, weights)), self._versions.get(weights[0])
        if version is not None and version.addresses == addresses:
            program = version.digester
        else:
            program = digester(addresses, [weight.nbytes for weight in weights], self._workers)
        digest = program().tobytes()
        if version is None or version.digester is not program or version.digest != digest:
            wasted = 0 if version is None or version.calls >= STEADY_CALLS else version.wasted + 1
            version = self._versions[weights[0]] = _Version(addresses, program, digest, wasted)
        version.calls += 1
        if version.network is None and (version.wasted < MOST_WASTED or version.calls > STEADY_CALLS):
            function = partial(_with_constants, self._function, list(map(_constant, weights)))
            version.network = fc.Network(function, workers=self._workers)
        network: fc.Network | None = version.network
        return network
