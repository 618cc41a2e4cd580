"""What the kernels are told of a problem: as -D options, and as their `Sizes` argument."""

from math import prod

from fastconv._core.problem import ConvProblem
from fastconv._cuda.heuristics.launch import image_elements
from fastconv._cuda.heuristics.windows import ThreadWindow
from fastconv._cuda.problem import DeviceProblem

Macros = dict[str, int | str]

#: With this many elements or cells, offsets have 64 bits. It leaves room for tiles that overhang.
WIDE_FROM = 1 << 30
_OVERHANG = 256


def is_wide(conv: ConvProblem) -> bool:
    """Offsets are also taken of cells in the padding, so the padding counts."""
    coarse = conv.size if conv.kind == "transposed" else conv.output
    cells = [max(conv.span(axis, coarse[axis]), conv.size[axis]) + conv.pad[axis] for axis in range(3)]
    padded = conv.batch * conv.in_channels * prod(cells)
    reach = max(conv.span(a, coarse[a] + _OVERHANG) + _OVERHANG * conv.dilation[a] for a in range(3))
    return max(padded, image_elements(conv)[1], conv.weight_count, reach) >= WIDE_FROM


def problem_macros(problem: DeviceProblem) -> Macros:
    conv = problem.conv
    macros: Macros = {
        "WIDE": is_wide(conv),
        "RANK": conv.rank,
        "MODE": conv.mode.upper(),
        "GROUPS": conv.groups,
        "GROUP_INPUTS": conv.group_inputs,
        "GROUP_OUTPUTS": conv.group_outputs,
        "SUM": "int32" if problem.quantized else conv.dtype,
        "X_TYPE": problem.x_type,
        "Y_TYPE": problem.y_type,
        "X_INNER": conv.x_order.channels_inner,
        "Y_INNER": conv.y_order.channels_inner,
    }
    for name in ("kernel", "stride", "dilation", "pad"):
        macros |= {f"{axis}_{name.upper()}": n for axis, n in zip("DHW", getattr(conv, name), strict=True)}
    return macros


def window_macros(windows: tuple[ThreadWindow, ...]) -> Macros:
    axes = zip("DHW", windows, strict=True)
    return {f"{axis}_{name.upper()}": n for axis, window in axes for name, n in window._asdict().items()}


def sizes_argument(conv: ConvProblem) -> list[int]:
    return [conv.batch, *conv.size, *conv.output]
