"""The geometry of a convolution and of a transposed one, each with its three passes over planes."""

from abc import ABC, abstractmethod

import numpy as np

from ._arrays import Array
from ._taps import gather, match, scatter
from ._window import Padding, PerAxis, Window, pad, padded_sizes, per_axis, unpad


class Layer(ABC):
    """A map that is linear in `x` and in `w`. Its shapes are those of planes."""

    y_shape: tuple[int, ...]

    def __init__(self, w_shape: tuple[int, ...], stride: PerAxis, dilation: PerAxis, groups: int) -> None:
        self.window = Window.of(w_shape[2:], stride, dilation)
        if groups < 1 or w_shape[0] % groups:
            raise ValueError(f"groups must divide the first axis of w, {w_shape[0]}, got {groups}")
        self.groups = groups

    @abstractmethod
    def forward(self, x: Array, w: Array) -> Array: ...

    @abstractmethod
    def backward_data(self, dy: Array, w: Array) -> Array: ...

    @abstractmethod
    def backward_weights(self, x: Array, dy: Array) -> Array: ...

    def backward_bias(self, dy: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(dy.sum(axis=tuple(range(1, dy.ndim))))


class Convolution(Layer):
    def __init__(
        self,
        x_shape: tuple[int, ...],
        w_shape: tuple[int, ...],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(w_shape, stride, dilation, groups)
        channels, batch, *sizes = x_shape
        if channels != w_shape[1] * groups:
            raise ValueError(f"x has {channels} channels but w expects {w_shape[1] * groups}")
        self.mode = padding_mode
        self.pads = self.window.pads(padding, sizes)
        self.padded = padded_sizes(sizes, self.pads)
        self.y_shape = (w_shape[0], batch, *self.window.positions(self.padded))

    def forward(self, x: Array, w: Array) -> Array:
        return gather(pad(x, self.pads, self.mode), w, self.window, self.groups, self.y_shape[2:])

    def backward_data(self, dy: Array, w: Array) -> Array:
        return unpad(scatter(dy, w, self.window, self.groups, self.padded), self.pads, self.mode)

    def backward_weights(self, x: Array, dy: Array) -> Array:
        return match(pad(x, self.pads, self.mode), dy, self.window, self.groups)


class Transposed(Layer):
    """Each input cell stamps the kernel on a canvas, and the padding is then trimmed from that."""

    def __init__(
        self,
        x_shape: tuple[int, ...],
        w_shape: tuple[int, ...],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(w_shape, stride, dilation, groups)
        channels, batch, *sizes = x_shape
        if channels != w_shape[0]:
            raise ValueError(f"x has {channels} channels but w expects {w_shape[0]}")
        window = self.window
        extra = np.array(per_axis(output_padding, "output_padding", len(sizes), least=0))
        if (extra >= np.maximum(window.stride, window.dilation)).any():
            raise ValueError(f"output_padding must be below max(stride, dilation), got {output_padding}")

        upsampled = np.multiply(sizes, window.stride)
        stamped = upsampled - window.stride + window.span
        before, after = np.transpose(window.pads(padding, upsampled.tolist()))
        named = padding if isinstance(padding, str) else None
        if named == "causal":
            before = np.zeros_like(before)
        outputs = extra + (upsampled if named in ("same", "causal") else stamped - before - after)
        if (outputs < np.minimum(sizes, 1)).any():
            raise ValueError(f"padding {padding} leaves nothing of {tuple(stamped.tolist())} outputs")
        canvas = np.maximum(stamped, before + outputs)

        self.sizes = tuple(sizes)
        self.canvas = tuple(canvas.tolist())
        self.trim = tuple(zip(before.tolist(), (canvas - before - outputs).tolist(), strict=True))
        self.y_shape = (w_shape[1] * groups, batch, *outputs.tolist())

    def forward(self, x: Array, w: Array) -> Array:
        return unpad(scatter(x, w, self.window, self.groups, self.canvas), self.trim)

    def backward_data(self, dy: Array, w: Array) -> Array:
        return gather(pad(dy, self.trim), w, self.window, self.groups, self.sizes)

    def backward_weights(self, x: Array, dy: Array) -> Array:
        return match(pad(dy, self.trim), x, self.window, self.groups)
