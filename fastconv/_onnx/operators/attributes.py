"""The attributes of convolutions and pools, for translators and for ONNX's evaluator alike."""

from collections.abc import Sequence
from typing import Any

from fastconv._core.sizes import greater

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class WindowAttributes:
    """With their defaults. `w_shape` is None for a pool."""

    def __init__(
        self, x_shape: Sequence[int], w_shape: Sequence[int] | None, attributes: dict[str, Any]
    ) -> None:
        if w_shape is not None and (len(x_shape) != len(w_shape) or len(w_shape) < 3):
            raise ValueError(f"X and W must have the same rank, of at least 3, got {x_shape} and {w_shape}")
        self._attributes, self.sizes = attributes, x_shape[2:]
        stated = self.per_axis("kernel_shape", 0)
        self.kernel = stated if w_shape is None else [int(taps) for taps in w_shape[2:]]
        if stated not in (self.kernel, [0] * len(stated)):
            raise ValueError(f"kernel_shape is {attributes['kernel_shape']} but W has shape {w_shape}")
        self.auto_pad = attributes.get("auto_pad") or "NOTSET"
        if self.auto_pad not in _AUTO_PADS:
            raise ValueError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}, got {self.auto_pad!r}")
        self.is_ceiled = bool(attributes.get("ceil_mode")) and not self.auto_pad.startswith("SAME")
        self.strides, self.dilations = self.per_axis("strides", 1), self.per_axis("dilations", 1)
        self.spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilations, strict=True)]
        self.options: dict[str, Any] = {
            "stride": self.strides,
            "dilation": self.dilations,
            "groups": attributes.get("group", 1),
        }

    def per_axis(self, name: str, default: int, each: int = 1) -> list[int]:
        given, count = self._attributes.get(name), each * len(self.sizes)
        if given is None or len(given) == 0:
            return [default] * count
        if len(given) != count:
            raise ValueError(
                f"{name} must have {count} values for {len(self.sizes)} spatial axes, got {given}"
            )
        return [int(value) for value in given]

    def _stated_pads(self) -> list[tuple[int, int]]:
        rank = len(self.sizes)
        pads = self.per_axis("pads", 0, 2) if self.auto_pad == "NOTSET" else [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))

    def _split(self, total: int) -> tuple[int, int]:
        """Before and after. A negative total falls wholly after."""
        before = max(0, total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2)
        return before, total - before

    def pads(self) -> list[tuple[int, int]]:
        """Of a forward pass."""
        if not self.auto_pad.startswith("SAME"):
            return self._stated_pads()
        axes = zip(self.sizes, self.spans, self.strides, strict=True)
        return [
            self._split(int(greater(0, span - 1 - (size - 1) % max(step, 1)))) for size, span, step in axes
        ]

    def forward(self) -> dict[str, Any]:
        """The options of `fastconv.conv`."""
        return {**self.options, "padding": "same" if self.auto_pad == "SAME_UPPER" else self.pads()}

    def _trims(self) -> list[tuple[int, int]]:
        """What a transposed pass cuts from its full result. A negative count lengthens it."""
        axes = list(zip(self.sizes, self.spans, self.strides, strict=True))
        extras, wanted = self.per_axis("output_padding", 0), self._attributes.get("output_shape")
        if wanted is not None and len(wanted):
            # Some exporters include the batch and the channels.
            wanted = wanted[2:] if len(wanted) == len(axes) + 2 else self.per_axis("output_shape", 0)
            surplus = [
                int((n - 1) * step + span - length)
                for (n, span, step), length in zip(axes, wanted, strict=True)
            ]
        elif self.auto_pad.startswith("SAME"):
            surplus = [span - step for _, span, step in axes]
        else:
            return [(pad[0], pad[1] - extra) for pad, extra in zip(self._stated_pads(), extras, strict=True)]
        pairs = [self._split(count + extra) for count, extra in zip(surplus, extras, strict=True)]
        return [(before, after - extra) for (before, after), extra in zip(pairs, extras, strict=True)]

    def transposed(self) -> tuple[dict[str, Any], list[int]]:
        """`fastconv.conv_transpose`'s options, and the cells after each axis of y that no tap reaches."""
        trims = self._trims()
        lacking = [max(0, -after) for _, after in trims]
        limits = map(max, self.strides, self.dilations)
        extra = [min(count, limit - 1) for count, limit in zip(lacking, limits, strict=True)]
        options = {"padding": [(before, max(0, after)) for before, after in trims], "output_padding": extra}
        return self.options | options, [count - own for count, own in zip(lacking, extra, strict=True)]
