"""Seeded random ONNX graphs, which are valid at any batch and spatial size.

A graph grows by motifs. Each takes a tensor of shape (batch, channels, *spatial) and gives another. Tensors
with the same `grid` have the same spatial sizes whatever the input, so they can be added or joined.
"""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from .random_nodes import RandomNodes, Tensor

CHANNELS = (1, 2, 3, 4, 6, 8, 16, 17, 24, 32, 40)
END = 2**63 - 1


class RandomGraph(RandomNodes):
    def __init__(self, seed, most_motifs=12):
        super().__init__(seed)
        self.dims = self.pick((1, 2, 2, 2, 2, 3))
        self.spatial = list(range(2, 2 + self.dims))
        self.inputs = [Tensor(f"x{i}", self.pick(CHANNELS), "input") for i in range(self.pick((1, 1, 2)))]
        self.tensors = list(self.inputs)
        motifs, odds = zip(*MOTIFS.items(), strict=True)
        for motif in self.random.choices(motifs, odds, k=self.between(2, most_motifs)):
            x = self.tensors[-1] if self.chance(0.8) else self.pick(self.tensors)
            y = motif(self, x)
            self.tensors.append(replace(x, name=y) if isinstance(y, str) else y)
        outputs = [self.tensors[-1].name, *(x.name for x in self.tensors if self.chance(0.1))]
        if self.chance(0.3):
            outputs[0] = self.head(self.tensors[-1])
        if self.chance(0.3):  # from inside a motif, where a pass may want to fuse it away
            outputs += [self.pick([*(node.output[0] for node in self.nodes), outputs[0]])]
        self.model = self.finish(dict.fromkeys(outputs))

    def finish(self, outputs):
        sizes = [f"size{axis}" for axis in self.spatial]
        inputs = [
            helper.make_tensor_value_info(x.name, TensorProto.FLOAT, ["batch", x.channels, *sizes])
            for x in self.inputs
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def feeds(self, count):
        """Inputs of new sizes, some near the last and so in its class, and at the end the first again."""
        most, shapes = (70, 26, 9)[self.dims - 1], []
        for _ in range(count - 1):
            if shapes and self.chance(0.5):
                shapes.append([shapes[-1][0], *(max(n + self.between(-2, 2), 1) for n in shapes[-1][1:])])
            else:
                shapes.append([self.pick((1, 1, 2, 3)), *(self.between(1, most) for _ in self.spatial)])
        for batch, *sizes in (*shapes, shapes[0]):
            named = {x.name: (batch, x.channels, *sizes) for x in self.inputs}
            order = "F" if self.chance(0.1) else "C"
            yield {name: self.rng.standard_normal(own, "f").copy(order) for name, own in named.items()}

    def partner(self, x):
        """An earlier tensor of the same shape, through a convolution if it has other channels."""
        other = self.pick([y for y in self.tensors if y.grid == x.grid])
        return other if other.channels == x.channels else self.conv(other, x.channels, keep=True)

    def window(self, keep=False):
        """Padded enough for an input of one element."""
        kernel = [self.pick((1, 1, 3, 3, 3, 2, 5 if self.dims < 3 else 1))] * self.dims
        if self.chance(0.2):
            kernel = [self.between(1, 4) for _ in self.spatial]
        strides = [1 if keep or self.chance(0.7) else self.between(1, 3)] * self.dims
        before = [taps // 2 if self.chance(0.8) else self.between(0, taps - 1) for taps in kernel]
        after = [taps - 1 - pad for taps, pad in zip(kernel, before, strict=True)]
        return {"kernel_shape": kernel, "strides": strides, "pads": before + after}

    # Motifs. One that returns a name keeps the shape.

    def conv(self, x, channels=None, keep=False):
        window, dilation = self.window(keep), self.pick((1, 1, 1, 1, 2))
        grid = x.grid if window["strides"][0] == 1 else object()
        if channels is None and self.chance(0.3):
            channels, groups = x.channels * self.pick((1, 1, 1, 2 if x.channels < 32 else 1)), x.channels
        else:
            channels = channels or self.pick((*CHANNELS, *[x.channels] * 5))
            groups = math.gcd(x.channels, channels) if self.chance(0.15) else 1
        shape = (channels, x.channels // groups, *window["kernel_shape"])
        inputs = [self.weight(*shape, scale=math.prod(shape[1:]) ** -0.5), self.weight(channels)]
        window["pads"] = [pad * dilation for pad in window["pads"]]
        if dilation == 1 and grid == x.grid and self.chance(0.1):
            del window["pads"]
            window["auto_pad"] = self.pick(("SAME_UPPER", "SAME_LOWER"))
        elif self.chance(0.15):
            x = replace(x, name=self.padded(x, window.pop("pads")))
        inputs = inputs[: self.between(1, 2)]
        y = self.node("Conv", x, *inputs, group=groups, dilations=[dilation] * self.dims, **window)
        return Tensor(y, channels, grid, x.growth)

    def bottleneck(self, x):
        """Convolutions in a row around a wide intermediate, which may run band by band."""
        y = self.conv(x, self.pick((48, 64, 96)), keep=True)
        for channels in (None, x.channels):
            y = self.conv(replace(y, name=self.activation(y)), channels, keep=self.chance(0.7))
        return replace(y, name=self.either_way("Add", y, x)) if y.grid == x.grid and self.chance(0.6) else y

    def conv_transpose(self, x):
        if x.growth >= 2:
            return self.conv(x)
        taps, pad = self.pick(((2, 0), (4, 1), (3, 1), (3, 0)))
        channels, groups = (x.channels, x.channels) if self.chance(0.2) else (self.pick(CHANNELS), 1)
        w = self.weight(
            x.channels, channels // groups, *[taps] * self.dims, scale=(x.channels / groups) ** -0.5
        )
        window = {"strides": [2] * self.dims, "pads": [pad] * 2 * self.dims, "group": groups}
        extra = [self.between(0, 1) for _ in self.spatial]
        inputs = [w, self.weight(channels)][: self.between(1, 2)]
        y = self.node("ConvTranspose", x, *inputs, output_padding=extra, **window)
        return Tensor(y, channels, object(), x.growth + 1)

    def pool(self, x):
        window, operator = self.window(), self.pick(("MaxPool", "AveragePool"))
        if operator == "AveragePool":
            window["count_include_pad"] = self.between(0, 1)
        grid = x.grid if window["strides"][0] == 1 else object()
        return replace(x, name=self.node(operator, x, **window), grid=grid)

    def batch_norm(self, x):
        vectors = [self.weight(x.channels) for _ in range(3)]
        return self.node(
            "BatchNormalization", x, *vectors, self.rng.uniform(0.3, 2, x.channels), epsilon=0.01
        )

    def norm(self, x):
        """With a large epsilon, since few elements may have a variance that is all rounding."""
        kind = self.between(0, 3)
        if kind == 0:
            return self.node(
                "InstanceNormalization", x, self.weight(x.channels), self.weight(x.channels), epsilon=0.1
            )
        if kind == 1:
            return self.node(self.pick(("Softmax", "LogSoftmax")), x, axis=self.between(1, self.dims + 1))
        if kind == 2:
            y = self.spelled_norm(x, self.pick(([1], self.spatial, [self.dims + 1], [1, *self.spatial])))
            return self.affine(replace(x, name=y))
        y, scale = self.node("Transpose", x, perm=[0, *self.spatial, 1]), self.weight(x.channels)
        if self.opset >= 17:
            y = self.node("LayerNormalization", y, scale, self.weight(x.channels), epsilon=0.1)
        else:
            y = self.either_way("Mul", self.spelled_norm(y, [self.dims + 1]), scale)
        return self.node("Transpose", y, perm=[0, self.dims + 1, *range(1, self.dims + 1)])

    def spelled_norm(self, x, axes):
        centred = self.node("Sub", x, self.mean(x, axes))
        square = self.node("Pow", centred, 2.0) if self.chance(0.7) else self.node("Mul", centred, centred)
        variance = self.mean(square, axes if self.chance(0.85) else [1])
        return self.node("Div", centred, self.node("Sqrt", self.node("Add", variance, 0.1)))

    def activation(self, x):
        names = ["Relu"] * 4 + ["Sigmoid", "Tanh", "Abs", "Neg", "Erf", "Softplus", "Clip", "PRelu"]
        names += ["LeakyRelu", "Elu", "HardSigmoid"] + ["HardSwish"] * (self.opset >= 14)
        name = self.pick(names + ["Gelu"] * (self.opset >= 20))
        if name == "Clip":
            return self.versioned(name, x, {"min": self.pick((0.0, -0.5)), "max": self.pick((6.0, 0.7))})
        if name == "PRelu":
            return self.node(name, x, self.weight(self.pick((1, x.channels)), *[1] * self.dims))
        takes_alpha = name in ("LeakyRelu", "Elu", "HardSigmoid")
        return self.node(name, x, **({"alpha": self.pick((1 / 6, 0.3, 1.5))} if takes_alpha else {}))

    def spelled_activation(self, x):
        """Now and then with another constant or operand, so that it only looks like the activation."""

        def near(value):
            return value if self.chance(0.9) else value * self.pick((0.5, 1.02))

        kind, gate = self.between(0, 4), x if self.chance(0.85) else self.partner(x)
        if kind == 0:
            return self.either_way("Mul", x, self.node("Sigmoid", gate))
        if kind == 1:
            return self.either_way(
                "Mul", x, self.node("HardSigmoid", gate, alpha=near(1 / 6), beta=near(0.5))
            )
        if kind == 2:
            y = self.versioned(
                "Clip", self.either_way("Add", gate, near(3.0)), {"min": 0.0, "max": near(6.0)}
            )
            return self.node("Div", self.either_way("Mul", x, y), near(6.0))
        if kind == 3:
            y = self.node("Erf", self.node("Div", gate, near(2**0.5)))
        else:
            cube = self.either_way("Mul", self.node("Pow", gate, 3.0), near(0.044715))
            y = self.node(
                "Tanh", self.either_way("Mul", self.either_way("Add", gate, cube), near(0.7978845608))
            )
        factors = self.random.sample([x, self.either_way("Add", y, near(1.0)), near(0.5)], 3)
        return self.either_way("Mul", self.node("Mul", *factors[:2]), factors[2])

    def affine(self, x):
        ones = [1] * self.dims
        shape = self.pick(((), (1,), (x.channels, *ones), (1, x.channels, *ones)))
        if self.chance(0.15):
            return self.node("Div", x, self.rng.uniform(0.5, 2, shape))
        return self.either_way(self.pick(("Add", "Add", "Mul", "Mul", "Sub", "Max")), x, self.weight(*shape))

    def residual(self, x):
        other, operator = self.partner(x), self.pick(("Add",) * 5 + ("Sub", "Mul", "Min", "Sum", "Where"))
        if operator == "Where":  # continuous, so that rounding cannot flip a result
            return self.node(operator, self.node("Greater", x, other), x, other)
        return self.either_way(operator, x, self.node("Tanh", other) if operator == "Mul" else other)

    def gate(self, x):
        """Squeeze and excite, or a broadcast of some other reduction."""
        if self.chance(0.5):
            pooled = self.node(self.pick(("GlobalAveragePool", "GlobalMaxPool")), x)
            y = self.conv(Tensor(pooled, x.channels, None), x.channels, keep=True)
        else:
            axes = sorted(self.random.sample(range(self.dims + 2), self.between(1, 2)))
            y = self.versioned(
                self.pick(("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum")), x, {"axes": axes}
            )
        y = self.node(self.pick(("Sigmoid", "HardSigmoid")), y)
        if self.chance(0.2):
            y = self.node("Expand", y, self.node("Shape", x))
        return self.either_way(self.pick(("Mul", "Mul", "Add")), x, y)

    def concat(self, x):
        if self.chance(0.2) and x.growth < 2:
            y = self.node("Concat", x, self.partner(x), axis=self.pick(self.spatial))
            return Tensor(y, x.channels, object(), x.growth + 1)
        others = [y for y in self.tensors if y.grid == x.grid and y.channels <= 40] or [x]
        parts = [x, *self.random.choices(others, k=self.between(1, 2))]
        self.random.shuffle(parts)
        return replace(x, name=self.node("Concat", *parts, axis=1), channels=sum(y.channels for y in parts))

    def padded(self, x, pads):
        moved = {"pads": [0, 0, *pads[: self.dims], 0, 0, *pads[self.dims :]]}
        if self.chance(0.3):
            return self.versioned("Pad", x, moved, mode="edge")
        return self.versioned(
            "Pad", x, moved | ({"value": self.pick((0.0, 1.5))} if self.chance(0.4) else {})
        )

    def pad(self, x):
        y = self.padded(x, [self.between(1, 2) for _ in 2 * self.spatial])
        if self.chance(0.4):  # now it is large enough to reflect, or to crop
            pads = [0, 0, *(self.between(0, 2) for _ in self.spatial)] * 2
            mode, pads = ("reflect", pads) if self.chance(0.6) else ("constant", [-(pad > 0) for pad in pads])
            y = self.versioned("Pad", y, {"pads": pads}, mode=mode)
        return replace(x, name=y, grid=object())

    def resize(self, x):
        """By 2, or to the size of another tensor, as a decoder does."""
        if self.opset < 10 or x.growth >= 2:
            return self.pool(x)
        mode, scales = self.pick(("nearest", "linear")), [1.0, 1.0, *[2.0] * self.dims]
        if self.dims == 1:
            mode = "nearest"
        if self.opset == 10:
            return Tensor(self.node("Resize", x, scales, mode=mode), x.channels, object(), x.growth + 1)
        coordinates = self.pick(("half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"))
        options = {"mode": mode, "coordinate_transformation_mode": coordinates}
        nothing = np.zeros(0) if self.opset < 13 else ""
        if mode == "linear" and self.chance(0.6):  # at other ratios, rounding decides which cell is nearest
            other = self.pick(self.tensors)
            rest = self.cut(self.node("Shape", other), [2], [END], [0])
            sizes = self.node("Concat", self.size(x, 0), [x.channels], rest, axis=0)
            return replace(
                other, name=self.node("Resize", x, nothing, nothing, sizes, **options), channels=x.channels
            )
        if mode == "nearest" and coordinates != "align_corners":
            options["nearest_mode"] = self.pick(("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"))
        return Tensor(self.node("Resize", x, nothing, scales, **options), x.channels, object(), x.growth + 1)

    def view(self, x):
        kind, axis = self.between(0, 5), self.pick(self.spatial)
        if kind == 0:
            order = self.random.sample(self.spatial, self.dims)
            return replace(x, name=self.node("Transpose", x, perm=[0, 1, *order]), grid=object())
        if kind == 1 and self.opset >= 10:
            start, end, step = self.pick(
                ((0, END, 2), (-1, -END, -1), (-3, END, 1), (0, 4, 1), (-1, -END, -2))
            )
            return replace(x, name=self.node("Slice", x, [start], [end], [axis], [step]), grid=object())
        if kind == 2 and self.opset >= 10:  # the first half, rounded up
            end = self.node("Div", self.node("Add", self.size(x, axis), [1]), [2])
            return replace(x, name=self.node("Slice", x, [0], end, [axis]), grid=object())
        if kind == 3 and x.channels > 1:
            first = self.between(1, x.channels - 1)
            sizes = [first, x.channels - first]
            names = self.versioned("Split", x, {"split": sizes}, axis=1, outputs=2)
            self.tensors.append(replace(x, name=names[0], channels=first))
            return replace(x, name=names[1], channels=sizes[1])
        if kind == 4 and x.channels % 2 == 0:  # a channel shuffle
            y = self.node(
                "Transpose", self.node("Reshape", x, [0, 2, x.channels // 2, -1]), perm=[0, 2, 1, 3]
            )
            return self.node("Reshape", y, self.node("Shape", x))
        indices = self.rng.integers(0, x.channels, self.pick(CHANNELS))
        return replace(x, name=self.node("Gather", x, indices, axis=1), channels=len(indices))

    def tokens(self, x):
        """A linear layer over the pixels as a sequence, perhaps with attention."""
        channels = self.pick(CHANNELS)
        y = self.node("Reshape", x, self.node("Concat", self.size(x, 0), [x.channels, -1], axis=0))
        w = self.weight(x.channels, channels, scale=x.channels**-0.5)
        y = self.node("MatMul", self.node("Transpose", y, perm=[0, 2, 1]), w)
        y = self.either_way("Add", y, self.weight(channels))
        if not x.growth and self.chance(0.3):
            keys = self.node("Transpose", self.node("Tanh", y), perm=[0, 2, 1])
            scores = self.node("Div", self.node("MatMul", y, keys), float(channels))
            y = self.node("MatMul", self.node("Softmax", scores, axis=2), y)
        shape = self.node("Concat", [-1, channels], *(self.size(x, axis) for axis in self.spatial), axis=0)
        y = self.node("Reshape", self.node("Transpose", y, perm=[0, 2, 1]), shape)
        return replace(x, name=y, channels=channels)

    def recurrent(self, x):
        """Along the last axis, with the other spatial axes in the batch."""
        (operator, gates), hidden = self.pick((("LSTM", 4), ("GRU", 3))), self.pick(CHANNELS)
        direction, count = self.pick((("forward", 1), ("reverse", 1), ("bidirectional", 2)))
        order = [self.dims + 1, 0, *self.spatial[:-1], 1]
        y = self.node(
            "Reshape", self.node("Transpose", self.node("Tanh", x), perm=order), [0, -1, x.channels]
        )
        weights = [self.weight(count, gates * hidden, n, scale=n**-0.5) for n in (x.channels, hidden)]
        options = {"linear_before_reset": self.between(0, 1)} if operator == "GRU" else {}
        bias = self.weight(count, 2 * gates * hidden)
        y = self.node(operator, y, *weights, bias, hidden_size=hidden, direction=direction, **options)
        shape = self.node("Concat", *(self.size(x, axis) for axis in order[:-1]), [-1], axis=0)
        y = self.node("Reshape", self.node("Transpose", y, perm=[0, 2, 1, 3]), shape)
        y = self.node("Transpose", y, perm=np.argsort(order).tolist())
        return replace(x, name=y, channels=count * hidden)

    def scale_by_size(self, x):
        return self.node(
            "Div", x, self.node("Sqrt", self.node("Cast", self.size(x, 2), to=TensorProto.FLOAT))
        )

    def head(self, x):
        y = self.node("GlobalAveragePool", x)
        y = (
            self.node("Flatten", y)
            if self.chance(0.5)
            else self.versioned("Squeeze", y, {"axes": self.spatial})
        )
        y = self.node(
            "Gemm", y, self.weight(10, x.channels), self.weight(10), transB=1, alpha=self.pick((1.0, 0.5))
        )
        return self.node("Softmax", y) if self.chance(0.5) else y


MOTIFS = {
    RandomGraph.conv: 10,
    RandomGraph.activation: 4,
    RandomGraph.residual: 4,
    RandomGraph.affine: 4,
    RandomGraph.spelled_activation: 3,
    RandomGraph.concat: 3,
    RandomGraph.view: 3,
    RandomGraph.batch_norm: 2,
    RandomGraph.norm: 2,
    RandomGraph.pool: 2,
    RandomGraph.gate: 2,
    RandomGraph.resize: 2,
    RandomGraph.conv_transpose: 1,
    RandomGraph.bottleneck: 2,
    RandomGraph.recurrent: 0.5,
    RandomGraph.pad: 1,
    RandomGraph.tokens: 1,
    RandomGraph.scale_by_size: 0.5,
}
