"""Checks a convolution's options and shapes, and turns them into a problem."""

from math import prod
from typing import Any, NamedTuple

from fastconv._core import checks
from fastconv._core.problem import PADDING_MODES, TOO_MANY_ELEMENTS, ConvProblem
from fastconv._core.sizes import fixed
from fastconv._graph.ops.axes import AxisMap, Extent, layout_name
from fastconv._graph.ops.window import Padding, PerAxis, SlidingWindow, per_axis


class Geometry(NamedTuple):
    """One call's shapes. `problem` lacks the type and the memory orders, and has 1 for each size of 0."""

    axes: AxisMap
    x: Extent
    y: Extent
    problem: ConvProblem

    @property
    def is_empty(self) -> bool:
        """Whether there is no product to sum."""
        x, y = self.x, self.y
        return 0 in (x.batch, x.channels, y.channels, *x.sizes, *y.sizes)

    def adjoint(self) -> "Geometry":
        return Geometry(self.axes, self.y, self.x, self.problem.adjoint())


class Options(NamedTuple):
    """What can be checked with the weights' shape alone."""

    w_shape: tuple[int, ...]
    window: SlidingWindow
    groups: int
    padding_mode: str
    channels_last: bool
    output_padding: tuple[int, ...] | None  #: None for a forward pass

    @classmethod
    def of(
        cls,
        w_shape: tuple[int, ...],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        channels_last: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
    ) -> "Options":
        w_shape = fixed(w_shape)
        form = "(C, K // groups, *kernel)" if transposed else "(K, C // groups, *kernel)"
        if not 3 <= len(w_shape) <= 5 or 0 in w_shape[2:]:
            is_bare = len(w_shape) in (1, 2)
            raise ValueError(
                f"w must be {form} with 1 to 3 kernel axes, none empty, got shape {w_shape}"
                + "; for one kernel on one channel, pass x[None] and w[None, None]" * is_bare
            )
        window = SlidingWindow.of(w_shape[2:], stride, dilation, padding)
        groups = checks.integer("groups", groups, 1)
        if w_shape[0] % groups:
            raise ValueError(f"groups={groups} does not divide axis 0 of w, which is {form} = {w_shape}")
        extra = None
        if transposed:
            extra = per_axis("output_padding", output_padding, len(w_shape) - 2, 0)
            if any(e >= max(s, d) for e, s, d in zip(extra, window.stride, window.dilation, strict=True)):
                raise ValueError(
                    f"output_padding must be below max(stride, dilation) on each axis, got {extra} "
                    f"with stride {window.stride} and dilation {window.dilation}"
                )
        mode = checks.choice("padding_mode", padding_mode, PADDING_MODES)
        return cls(w_shape, window, groups, mode, checks.flag("channels_last", channels_last), extra)

    @property
    def transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def channels(self) -> tuple[int, int]:
        """Of x and of y."""
        first, second = self.w_shape[0], self.w_shape[1] * self.groups
        return (first, second) if self.transposed else (second, first)

    def keywords(self) -> dict[str, Any]:
        """The arguments of the public function that give these options."""
        _, stride, dilation, padding = self.window
        own = "output_padding" if self.transposed else "padding_mode"
        shared = {"stride": stride, "padding": padding, "dilation": dilation, "groups": self.groups}
        return {**shared, own: getattr(self, own), "channels_last": self.channels_last}

    def geometry(self, x_shape: tuple[int, ...], name: str = "x") -> Geometry:
        window, (inputs, outputs) = self.window, self.channels
        axes = AxisMap.of(name, x_shape, len(window.kernel), self.channels_last, f"w's shape {self.w_shape}")
        x = axes.extent(x_shape)
        if x.channels != inputs:
            raise ValueError(self._channel_mismatch(name, x_shape, axes))
        if self.output_padding is None:
            pads, sizes = window.outputs(name, x.sizes)
            if self.padding_mode != "zeros" and 0 in x.sizes and 0 not in sizes:
                raise ValueError(
                    f"padding_mode={self.padding_mode!r} cannot extend {name}, of shape {x_shape}"
                )
        else:
            pads, sizes = window.transposed_outputs(x.sizes, self.output_padding)
        if prod(filter(None, (x.batch, outputs, *sizes))) >= TOO_MANY_ELEMENTS:
            shape = axes.shape(Extent(x.batch, outputs, sizes))
            raise MemoryError(f"cannot allocate a result of shape {shape}")
        befores, kernel = [before for before, _ in pads], window.kernel
        coarse = x.sizes if self.transposed else sizes
        idle = [n == 1 and not befores[i] and sizes[i] == kernel[i] == 1 for i, n in enumerate(x.sizes)]
        axes = axes.without(idle)
        problem = ConvProblem(
            "transposed" if self.transposed else "forward",
            x.batch or 1,
            inputs or self.groups,
            outputs or self.groups,
            axes.triple([size or 1 for size in x.sizes], 1),
            axes.triple([size or 1 for size in sizes], 1),
            axes.triple(window.kernel, 1),
            axes.triple([s if n > 1 else 1 for s, n in zip(window.stride, coarse, strict=True)], 1),
            axes.triple([d if n > 1 else 1 for d, n in zip(window.dilation, window.kernel, strict=True)], 1),
            axes.triple(befores, 0),
            self.groups,
            self.padding_mode if self.padding_mode != "zeros" and any(map(any, pads)) else "zeros",
        )
        return Geometry(axes, x, Extent(x.batch, outputs, sizes), problem)

    def _channel_mismatch(self, name: str, shape: tuple[int, ...], axes: AxisMap) -> str:
        expected, found = self.channels[0], axes.extent(shape).channels
        message = f"{name} has {found} channels on axis {axes.channel_dimension} but w expects {expected}"
        other = axes._replace(channels_last=not self.channels_last)
        if other.extent(shape).channels == expected:
            layout = layout_name(len(self.window.kernel), other.channels_last)
            return f"{message}; if {name} is {layout}, pass channels_last={other.channels_last}"
        groups = found // max(1, self.w_shape[1])
        divides = groups and groups * self.w_shape[1] == found and self.w_shape[0] % groups == 0
        if divides and not self.transposed:
            return f"{message}; for groups of {self.w_shape[1]}, pass groups={groups}"
        message += f" ({name} is {shape}, w is {self.w_shape}, groups={self.groups})"
        last = self.w_shape[-1] if self.transposed else self.w_shape[-2] * self.groups
        if self.channels_last and found == last:
            message += "; if w has its channels last too, pass np.moveaxis(w, (-1, -2), (0, 1))"
        return message
