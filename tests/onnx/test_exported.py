"""Small models that PyTorch exports with open sizes, against PyTorch at other sizes."""

import io

import numpy as np
import pytest

pytest.importorskip("onnx")
torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import fastconv as fc  # noqa: E402
from fastconv.interop.onnx import InferenceSession  # noqa: E402


def conv_block(dims, inputs, outputs, activation=nn.ReLU, norm="BatchNorm", kernel=3, stride=1):
    conv = getattr(nn, f"Conv{dims}d")(inputs, outputs, kernel, stride, kernel // 2)
    return nn.Sequential(conv, getattr(nn, f"{norm}{dims}d")(outputs, affine=True), activation())


class UNet(nn.Module):
    """An odd size loses a row in the pool, which the decoder pads back."""

    def __init__(self, dims, channels=3, depth=2):
        super().__init__()
        kind = {"norm": "InstanceNorm", "activation": nn.LeakyReLU} if dims == 3 else {}
        self.first = conv_block(dims, channels, width := 32 >> depth, **kind)
        self.pool = getattr(nn, f"MaxPool{dims}d")(2)
        self.inner = UNet(dims, width, depth - 1) if depth > 1 else conv_block(dims, width, 2 * width, **kind)
        self.up = getattr(nn, f"ConvTranspose{dims}d")(2 * width, width, 2, 2)
        self.last = conv_block(dims, 2 * width, width, **kind)

    def forward(self, x):
        skip = self.first(x)
        y = self.up(self.inner(self.pool(skip)))
        pads = [pad for axis in range(x.dim() - 1, 1, -1) for pad in (0, skip.shape[axis] - y.shape[axis])]
        return self.last(torch.cat([skip, functional.pad(y, pads)], 1))


class Detector(nn.Module):
    """A feature pyramid with one head for every level, whose boxes are decoded on a grid."""

    def __init__(self):
        super().__init__()
        pairs = ((3, 8), (8, 16), (16, 16))
        self.stages = nn.ModuleList(conv_block(2, *pair, nn.SiLU, stride=2) for pair in pairs)
        self.spread, self.merge = (
            conv_block(2, 32, 16, nn.Hardswish, kernel=1),
            conv_block(2, 32, 16, nn.SiLU),
        )
        self.side, self.head = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 7, 3, padding=1)

    def forward(self, x):
        fine = self.stages[0](x)
        middle = self.stages[1](fine)
        coarse = self.stages[2](middle)
        coarse = self.spread(torch.cat([coarse, functional.max_pool2d(coarse, 5, 1, 2)], 1))
        middle = self.merge(torch.cat([functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.side(fine) + functional.interpolate(middle, fine.shape[2:], mode="bilinear")
        boxes, scores = [], []
        for level in (fine, middle, coarse):
            box, score = self.head(level).split([4, 3], 1)
            boxes.append((box.sigmoid() + torch.arange(level.shape[3]).float()).flatten(2))
            scores.append(score.flatten(2).transpose(1, 2).softmax(-1))
        return torch.cat(boxes, 2), torch.cat(scores, 1)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.scale = (
            nn.Conv2d(width, width, 7, padding=3, groups=width),
            nn.Parameter(torch.rand(width)),
        )
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + (self.scale * self.mix(self.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def convnext():
    return nn.Sequential(
        *(
            nn.Conv2d(3, 24, 4, 4),
            nn.GroupNorm(1, 24),
            ConvNeXtBlock(24),
            nn.Conv2d(24, 48, 2, 2),
            ConvNeXtBlock(48),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(48), nn.Linear(48, 10)),
    )


class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(
            conv_block(2, 1, 8), nn.MaxPool2d(2), conv_block(2, 8, 16), nn.AvgPool2d((2, 1))
        )
        self.lstm, self.gru = nn.LSTM(64, 24, 2, bidirectional=True), nn.GRU(48, 20, batch_first=True)
        self.letters = nn.Linear(20, 37)

    def forward(self, x):
        y = self.convs(x)
        y, _ = self.lstm(y.reshape(y.shape[0], 64, -1).permute(2, 0, 1))
        y, state = self.gru(y.transpose(0, 1))
        return self.letters(y).log_softmax(2), state


class TemporalBlock(nn.Module):
    """Causal in both usual ways: by cutting the end off, and by padding the start."""

    def __init__(self, dilation):
        super().__init__()
        self.reach = 2 * dilation
        self.first = nn.Conv1d(16, 32, 3, padding=self.reach, dilation=dilation)
        self.second, self.activation = nn.Conv1d(16, 16, 3, dilation=dilation), nn.PReLU(16)

    def forward(self, x):
        value, gate = self.first(x)[:, :, : -self.reach].chunk(2, 1)
        return self.activation(
            x + self.second(functional.pad(value.tanh() * gate.sigmoid(), (self.reach, 0)))
        )


def temporal():
    return nn.Sequential(nn.Conv1d(5, 16, 1), *map(TemporalBlock, (1, 2, 8)), nn.Conv1d(16, 3, 1))


#: Each is exported at its first shape, and an axis is open if its size varies.
MODELS = {
    "U-Net": (lambda: UNet(2), [(1, 3, 16, 16), (2, 3, 37, 50), (2, 3, 38, 49), (1, 3, 4, 5)]),
    "3-D U-Net": (lambda: UNet(3), [(1, 3, 8, 8, 8), (2, 3, 9, 14, 11), (1, 3, 12, 8, 17)]),
    "detector": (Detector, [(1, 3, 32, 32), (2, 3, 64, 40), (1, 3, 8, 104), (1, 3, 8, 112)]),
    "ConvNeXt": (convnext, [(1, 3, 32, 32), (3, 3, 45, 70), (3, 3, 44, 75), (1, 3, 8, 9)]),
    "CRNN": (CRNN, [(1, 1, 16, 32), (3, 1, 16, 101), (3, 1, 16, 98), (1, 1, 16, 2)]),
    "temporal": (temporal, [(1, 5, 40), (2, 5, 333), (2, 5, 340), (1, 5, 1)]),
}


def trained(make):
    """With norms that are not the identity."""
    torch.manual_seed(0)
    model = make().eval()
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.3, 0.3)))
    return model


@pytest.mark.filterwarnings("ignore")  # the exporter's
@pytest.mark.parametrize(("opset", "folds"), [(12, False), (17, True), (20, True)])
@pytest.mark.parametrize("name", MODELS)
def test_a_session_gives_pytorchs_results_at_every_size(name, opset, folds, rng):
    make, shapes = MODELS[name]
    model, file = trained(make), io.BytesIO()
    axes = {axis: f"size{axis}" for axis, sizes in enumerate(zip(*shapes, strict=True)) if len({*sizes}) > 1}
    options = {"opset_version": opset, "do_constant_folding": folds, "dynamic_axes": {"x": axes}}
    torch.onnx.export(model, torch.zeros(shapes[0]), file, input_names=["x"], dynamo=False, **options)
    session = InferenceSession(file.getvalue())
    for shape in shapes:
        x = rng.standard_normal(shape, "f")
        with torch.no_grad():
            expected = model(torch.from_numpy(x))
        expected = expected if isinstance(expected, tuple) else (expected,)
        for result, truth in zip(session.run(None, {"x": x}), expected, strict=True):
            np.testing.assert_allclose(
                result, truth, rtol=0, atol=2e-5 * truth.abs().max().item(), strict=True
            )
    plan = fc.explain(fc.Network.from_onnx(file.getvalue()), rng.standard_normal(shapes[1], "f"))
    assert [step.op for step in plan.steps if step.is_host and step.elements > 1000] == []
