"""Rewrites the float operators between DequantizeLinear and QuantizeLinear, so that they run on the bytes.

The nodes that it makes have their translators in `operators.qdq`. No model can name them.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from math import inf
from typing import Any, cast

import numpy as np
from onnx import TensorProto

from fastconv._core import settings
from fastconv._core.dtypes import FLOAT32, Array
from fastconv._core.quantized import LEAST_SCALE, MOST_SCALE
from fastconv._onnx.nodes import Body, Node, needed_for
from fastconv._onnx.operators.qdq import Encoding
from fastconv._onnx.operators.quantized import BYTES
from fastconv._onnx.operators.windows import MOST_SPATIAL_AXES

#: These only move or pick the elements of their first input.
_MOVES = frozenset(
    {
        *(
            "Reshape",
            "Transpose",
            "Flatten",
            "Squeeze",
            "Unsqueeze",
            "Slice",
            "Split",
            "Gather",
            "Expand",
            "Tile",
        ),
        *("DepthToSpace", "SpaceToDepth", "MaxPool", "Resize"),
    }
)
_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
#: A model with none of these has nothing to rewrite.
_SIGNS = frozenset({"QuantizeLinear", "DequantizeLinear", *_INTEGER_PRODUCTS})
#: Of a tensor with these scales, every real value is finite.
_MOST_STEP = MOST_SCALE / 256


def is_quantized(body: Body) -> bool:
    return any(node.op in _SIGNS or any(map(is_quantized, node.bodies())) for node in body.nodes)


def _moves(node: Node) -> bool:
    if node.op == "Resize":
        is_cropped = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attributes["mode"] == "nearest" and not is_cropped
    return node.op in _MOVES and (node.op != "MaxPool" or len(node.outputs) == 1)


class Rewriter:
    """It adds to the `constants`, whose weights are still integers. New tensors count down from -1."""

    def __init__(self, constants: dict[int, Array]) -> None:
        dot = settings.current_machine().integer_dot(True)
        self.constants, self.numbers = constants, count(-1, -1)
        #: The type that the dot product takes as it is.
        self.native = np.dtype(np.int8 if dot and dot.terms == "int8" else np.uint8)

    def rewritten(self, body: Body) -> Body:
        for node in body.nodes:
            for key, value in node.attributes.items():
                if type(value) is Body:
                    node.attributes[key] = self.rewritten(value)
        nodes = [Node(n.op, n.version, n.name, n.inputs, n.outputs, n.attributes) for n in body.nodes]
        return Body(
            body.inputs, needed_for(body.outputs, _Pass(self, nodes).nodes), body.outputs, body.declared
        )

    def constant(self, array: Array) -> int:
        self.constants[number := next(self.numbers)] = array
        return number

    def steps_of(self, node: Node) -> Encoding | None:
        """Of a conversion with one float32 scale and one zero point of 8 bits."""
        if node.op not in ("QuantizeLinear", "DequantizeLinear") or node.inputs[0] in self.constants:
            return None
        scale, zero = (self.constants.get(cast(int, i)) for i in (*node.inputs, None)[1:3])
        if scale is None or zero is None or (scale.size, zero.size, scale.dtype) != (1, 1, FLOAT32):
            return None
        is_usual = not any(map(node.attributes.get, ("output_dtype", "precision")))
        if is_usual and zero.dtype in BYTES and LEAST_SCALE <= scale.item() <= _MOST_STEP:
            return Encoding(scale.item(), zero.item(), zero.dtype)
        return None


class _Pass:
    """Goes through one body's nodes, and leaves the new ones in `nodes`. Some of those are then unused."""

    def __init__(self, rewriter: Rewriter, nodes: Sequence[Node]) -> None:
        self._rewriter, self._constants, self.nodes = rewriter, rewriter.constants, list[Node]()
        self._makers = {tensor: node for node in nodes for tensor in node.outputs}
        self._readers: defaultdict[int | None, list[Node]] = defaultdict(list)
        for node in nodes:
            for tensor in node.reads:
                self._readers[tensor].append(node)
        #: The bytes that each real tensor stands for.
        self._bytes: dict[int | None, tuple[int, Encoding]] = {}
        self._absorbed: set[Node] = set()
        for node in nodes:
            if node not in self._absorbed and not self._replace(node):
                self.nodes.append(node)

    def _add(
        self, like: Node, op: str, inputs: Sequence[int | None], output: int | None, **given: Any
    ) -> int:
        output = next(self._rewriter.numbers) if output is None else output
        self.nodes.append(Node(op, like.version, like.name, inputs, [output], given))
        return output

    def _only_reader(self, node: Node, *ops: str) -> Node | None:
        readers = self._readers[node.outputs[0]]
        is_only = len(readers) == 1 and readers[0].op in ops and readers[0].inputs[0] == node.outputs[0]
        return readers[0] if is_only else None

    def _stored_as(self, tensor: int | None, steps: Encoding) -> Encoding:
        """Bytes that only pass from one conversion to others get the type that the dot product takes."""
        maker, steps_of = self._makers.get(tensor), self._rewriter.steps_of
        if maker is None or maker.op != "QuantizeLinear":
            return steps
        ends = [steps_of(maker), *(n.op == "DequantizeLinear" and steps_of(n) for n in self._readers[tensor])]
        return (
            steps.retyped(self._rewriter.native) if all(e and e.dtype == steps.dtype for e in ends) else steps
        )

    def _rounding(self, node: Node | None) -> Encoding | None:
        steps = node and self._rewriter.steps_of(node)
        return self._stored_as(node.outputs[0], steps) if node and steps else None

    def _dequantize(self, like: Node, values: int, steps: Encoding, real: int | None) -> None:
        self._bytes[self._add(like, "BytesToReals", [values], real, steps=steps)] = values, steps

    def _quantize(self, like: Node, real: int | None, steps: Encoding, output: int | None = None) -> int:
        """Each use dequantizes anew, so that the real values are never stored."""
        if real in self._bytes:
            values, own = self._bytes[real]
            if own == steps:
                return self._add(like, "SameBytes", [values], output, steps=steps)
            real = self._add(like, "BytesToReals", [values], None, steps=own)
        return self._add(like, "RealsToBytes", [real], output, steps=steps)

    def _replace(self, node: Node) -> bool:
        steps, known = self._rewriter.steps_of(node), [self._bytes.get(tensor) for tensor in node.inputs]
        if steps and node.op == "QuantizeLinear":
            self._quantize(node, node.inputs[0], cast(Encoding, self._rounding(node)), node.outputs[0])
        elif steps:
            self._dequantize(
                node, cast(int, node.inputs[0]), self._stored_as(node.inputs[0], steps), node.outputs[0]
            )
        elif node.op in _INTEGER_PRODUCTS:
            return self._to_reals(node)
        elif node.op == "Concat":
            return all(known) and self._concat(node)
        elif node.op in ("Add", "Mul") and any(known):
            inputs = [own[0] if own else tensor for own, tensor in zip(known, node.inputs, strict=True)]
            self._add(
                node, f"Bytes{node.op}", inputs, node.outputs[0], steps=[own and own[1] for own in known]
            )
        elif not (known and known[0]):
            return False
        elif node.op == "GlobalAveragePool":
            self._add(node, "BytesMean", known[0][:1], node.outputs[0], steps=known[0][1])
        elif _moves(node):
            moved = [next(self._rewriter.numbers) for _ in node.outputs]
            inputs = [known[0][0], *node.inputs[1:]]
            self.nodes.append(Node(node.op, node.version, node.name, inputs, moved, node.attributes))
            for values, real in zip(moved, node.outputs, strict=True):
                self._dequantize(node, values, known[0][1], real)
        else:
            return node.op in ("Conv", "ConvTranspose", "MatMul", "Gemm") and self._product(node, *known[0])
        return True

    def _to_reals(self, node: Node) -> bool:
        """Sums that are cast at once are never stored as integers."""
        after = self._only_reader(node, "Cast")
        if after is None or after.attributes["to"] != TensorProto.FLOAT:
            return False
        self._absorbed.add(after)
        self._add(node, node.op, node.inputs, after.outputs[0], **node.attributes, dtype=FLOAT32)
        return True

    def _concat(self, node: Node) -> bool:
        after = self._only_reader(node, "QuantizeLinear")
        if after is None or not (steps := self._rounding(after)):
            return False
        self._absorbed.add(after)
        parts = [self._quantize(after, real, steps) for real in node.inputs]
        self._add(node, "Concat", parts, after.outputs[0], **node.attributes)
        return True

    def _weights(self, node: Node) -> list[int] | None:
        """The values, the scales and the zero points, with the output channels along the first axis."""
        maker, given = self._makers.get(node.inputs[1]), node.attributes
        is_turned = node.op == "MatMul" or (node.op == "Gemm" and not given["transB"])
        if maker and maker.op == "Transpose" and node.op in ("MatMul", "Gemm"):
            is_turned = not is_turned
            is_swap = maker.attributes.get("perm") in (None, [1, 0])
            maker = self._makers.get(maker.inputs[0]) if is_swap else None
        if maker is None or maker.op != "DequantizeLinear" or maker.attributes.get("block_size"):
            return None
        if any(i is not None and i not in self._constants for i in maker.inputs):
            return None
        w, scale, zero = (cast(Array, self._constants.get(cast(int, i))) for i in (*maker.inputs, None)[:3])
        zero, axis = (
            np.zeros((), w.dtype) if zero is None else zero,
            int(is_turned or node.op == "ConvTranspose"),
        )
        is_valid = (
            w.dtype == zero.dtype and scale.dtype == FLOAT32 and ((scale >= 0) & (scale <= _MOST_STEP)).all()
        )
        if not (is_valid and w.dtype in BYTES and w.size) or (w.ndim < 3) != (node.op in ("MatMul", "Gemm")):
            return None
        if not 2 <= w.ndim <= 2 + MOST_SPATIAL_AXES or maker.attributes.get("output_dtype"):
            return None
        named = maker.attributes.get("axis", 1)
        is_along = named in (axis, axis - w.ndim) and scale.shape == (w.shape[axis],)
        if (scale.size != 1 and not is_along) or (zero.size != 1 and zero.shape != scale.shape):
            return None
        shape = (scale.size,) * (scale.size != 1)
        parts = w.T if is_turned else w, scale.reshape(shape), np.broadcast_to(zero.squeeze(), shape).copy()
        return [*map(self._rewriter.constant, parts)]

    def _bounds(self, node: Node) -> tuple[float, float] | None:
        if node.op == "Relu":
            return 0, inf
        bounds = [node.attributes.get("min", -inf), node.attributes.get("max", inf)]
        for i, tensor in enumerate(node.inputs[1:]):
            if tensor is not None:
                array = self._constants.get(tensor)
                bounds[i] = array.item() if array is not None and array.size == 1 else np.nan
        return (bounds[0], bounds[1]) if bounds[0] <= bounds[1] else None

    def _product(self, node: Node, x: int, steps: Encoding) -> bool:
        """It takes in a clip and a rounding, if they follow."""
        given, bias = node.attributes, (*node.inputs, None)[2]
        if node.op == "Gemm" and (given["alpha"], given["beta"], given["transA"]) != (1, 1, 0):
            return False
        if (weights := self._weights(node)) is None:
            return False
        last, clip = node, self._only_reader(node, "Relu", "Clip")
        if clip and (bounds := self._bounds(clip)):
            last = clip
        else:
            bounds = None
        after = self._only_reader(last, "QuantizeLinear")
        if after and (rounding := self._rounding(after)):
            self._absorbed.update((last, after))
        else:
            after, bounds, rounding = node, None, None
        ending = {"steps": steps, "bounds": bounds, "rounding": rounding}
        self._add(node, f"Bytes{node.op}", [x, *weights, bias], after.outputs[0], **ending, given=given)
        return True
