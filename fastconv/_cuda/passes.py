"""Checked and planned passes on a device, ready to run on any arrays of the same description."""

from math import prod
from typing import Literal

from fastconv._api.call import Described
from fastconv._api.inputs import type_name
from fastconv._api.post import Program
from fastconv._core.device import DeviceProblem
from fastconv._cuda.arrays import DeviceArray, Image, check_out, cupy, flat, mark, may_overlap
from fastconv._cuda.exactness import check_sums, check_weight_sums
from fastconv._cuda.heuristics.launch import image_elements
from fastconv._cuda.kernels import device_of
from fastconv._cuda.post import Steps
from fastconv._cuda.solvers.forward import Finish, Quantization

#: What sums are made in: the float type of the arguments, float64, int32, or int32 less a zero point of x.
Sums = Literal["real", "float64", "int32", "compensated"]


class _Pass:
    """It keeps no array."""

    def __init__(
        self,
        described: Described,
        x: DeviceArray,
        y: DeviceArray | None,
        w_type: str,
        sums: Sums,
    ) -> None:
        self.geometry = geometry = described.geometry
        self.ordinal = x.data.device_id
        self.x = Image(geometry.frame, geometry.x, x.dtype, False, x)
        self.y = Image(geometry.frame, geometry.y, described.dtype if y is None else y.dtype, self.x.inner, y)
        conv = described.problem._replace(x_order=self.x.order, y_order=self.y.order, exact=False)
        quantized, compensated = sums in ("int32", "compensated"), sums == "compensated"
        if sums != "real":
            conv = conv._replace(dtype="float32" if quantized else "float64")
        types = type_name(x.dtype), w_type, type_name(self.y.dtype)
        self.problem = DeviceProblem(conv, *types, device_of(self.ordinal), quantized, compensated)
        self.request = described.request._replace(problem=self.problem)
        self.is_empty = geometry.is_empty

    def plan(self) -> None:
        self.routine = self.request.plan()._routine

    def zeros_for_x(self) -> DeviceArray:
        """In a call with no product to sum, the problem has 1 for each size of 0."""
        return cupy().zeros(image_elements(self.problem.conv)[0], self.x.dtype)


class Forward(_Pass):
    """`conv`, `conv_transpose` or `conv_backward_data`."""

    def __init__(
        self,
        described: Described,
        x: DeviceArray,
        w: DeviceArray,
        out: DeviceArray | None,
        sums: Sums = "real",
    ) -> None:
        frame, _, y, _ = described.geometry
        if out is not None:
            check_out(out, frame.shape(y))
        super().__init__(described, x, out, type_name(w.dtype), sums)
        self._axes = frame.axes
        self._no_steps = Steps((), self._axes, self.ordinal)

    def plan(self) -> None:
        if not self.y.is_dense and prod(self.y.shape) > 1 << 32:
            self.y.allocate()  # a result that cannot be allocated must fail before it is planned
        super().plan()

    def __call__(
        self,
        x: DeviceArray,
        w: DeviceArray,
        bias: DeviceArray | None,
        program: Program,
        out: DeviceArray | None,
        quantization: Quantization | None = None,
        exact: bool = False,
    ) -> DeviceArray:
        steps = Steps(program, self._axes, self.ordinal) if program else self._no_steps
        if quantization is None:
            check_sums(self.problem.conv, x, w, bias, program, self.y.dtype)
        y: DeviceArray = (
            out if self.y.is_dense and not _is_read(out, (x, w, bias), steps) else self.y.allocate()
        )
        if self.is_empty:
            if not y.size:
                return y if out is None else out
            x, w = self.zeros_for_x(), cupy().zeros(self.problem.conv.weight_count, w.dtype)
            quantization = quantization and quantization._replace(x_zero=0)
        else:
            x, w = self.x.dense(x), flat(w)
        finish = Finish("none" if bias is None else type_name(bias.dtype), steps.codes, exact)
        self.routine(x, w, None if bias is None else flat(bias), y, finish, steps.argument, quantization)
        if out is None or out is y:
            return y
        out[...] = y
        return out


def _is_read(out: DeviceArray, inputs: tuple[DeviceArray | None, ...], steps: Steps) -> bool:
    """Whether writing `out` could change an element before it is read. An operand may be `out` itself."""
    operands = [
        operand
        for operand, is_elementwise in steps.operands
        if not (is_elementwise and operand.data.ptr == out.data.ptr and mark(operand) == mark(out))
    ]
    return any(array is not None and may_overlap(array, out) for array in (*inputs, *operands))


class Weights(_Pass):
    """`conv_backward_weights`."""

    def __init__(
        self, described: Described, x: DeviceArray, dy: DeviceArray, w_shape: tuple[int, ...]
    ) -> None:
        super().__init__(described, x, dy, type_name(described.dtype), "real")
        self._w_shape, self._dtype = w_shape, described.dtype

    def plan(self) -> None:
        if prod(self._w_shape) > 1 << 32:
            cupy().empty(self._w_shape, self._dtype)
        super().plan()

    def __call__(self, x: DeviceArray, dy: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        check_weight_sums(x, dy, self._w_shape[0], self._dtype)
        allocate = cupy().zeros if self.is_empty else cupy().empty
        dw, dbias = allocate(self._w_shape, self._dtype), allocate(self._w_shape[:1], self._dtype)
        if not self.is_empty:
            self.routine(self.x.dense(x), self.y.dense(dy), dw, dbias)
        elif dy.size:  # only the bias met dy
            unused = allocate(self.problem.conv.weight_count, self._dtype)
            self.routine(self.zeros_for_x(), self.y.dense(dy), unused, dbias)
        return dw, dbias
