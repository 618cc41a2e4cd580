"""Which layers of a CUDA model are quicker on fastconv. The bounds come from timings on an H200."""

from math import prod

from fastconv._core import settings
from fastconv.interop.torch._formats import Layout
from fastconv.interop.torch._layer import Layer, Sizes

DENSE = "cuDNN is quicker on layers without groups"
#: Outputs times taps. Below this, the host's time for a call counts for more than the kernel's.
_LEAST_WORK = 25_000_000
#: Inputs times outputs of the widest group that gains: on tensor cores, and where only cuDNN uses them.
_WIDEST, _WIDEST_PLAIN = 48 * 48, 12 * 12


def why_slower(layer: Layer, w: Sizes, y: Layout, itemsize: int, trains: bool) -> str | None:
    taps, width = prod(w[2:]), w[0] // layer.groups * w[1]
    if prod(y.shape) * taps < _LEAST_WORK:
        return "the layer is too small to gain"
    if width > _WIDEST:
        return "cuDNN is quicker on such wide groups"
    if width > _WIDEST_PLAIN and itemsize == 4 and settings.current().float32_math != "tf32":
        return 'cuDNN is quicker on wide groups in float32, unless float32_math="tf32"'
    is_usual = y.is_last and len(w) == 4 and taps <= (9 if itemsize == 4 else 25) and max(layer.dilation) == 1
    is_narrow = width == 1 or (w[1] == 4 and itemsize == 2)
    if is_usual and is_narrow and not (trains and max(layer.stride) > 1):
        return "cuDNN is as quick on small kernels with channels last"
    return None
