import io
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.closeness import assert_strictly_close
from support.onnx_text import model_of
from support.streams import chunks_of, streamed

import fastconv as fc


def exported(module, x, axis):
    import torch

    file, axes = io.BytesIO(), {"x": {0: "batch", axis: "time"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, (x,), file, input_names=["x"], dynamic_axes=axes, opset_version=17, dynamo=False
        )
    return fc.Network.from_onnx(file.getvalue())


def test_an_exported_denoiser_streams(rng):
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.down = nn.Conv1d(1, 8, 5), nn.Conv1d(8, 16, 4, 2)
            self.chomped, self.batch_norm = nn.Conv1d(16, 32, 3, padding=4, dilation=2), nn.BatchNorm1d(32)
            self.lstm, self.gru = nn.LSTM(16, 16, 2), nn.GRU(16, 16, batch_first=True)
            self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)
            self.up, self.last = nn.ConvTranspose1d(16, 8, 4, 2), nn.Conv1d(24, 1, 3, padding=1)

        def forward(self, x):
            skip = functional.elu(self.first(functional.pad(x, (4, 0), "replicate")))
            y = self.down(torch.cat([skip.new_zeros(x.shape[0], 8, 2), skip], 2))
            y = y + functional.glu(self.batch_norm(self.chomped(y)[..., :-4]), 1)
            z = self.gru(self.lstm(y.permute(2, 0, 1))[0].transpose(0, 1))[0]
            z = self.up(functional.gelu(self.linear(self.norm(z))).transpose(1, 2))[..., :-2]
            wide = functional.interpolate(
                functional.avg_pool1d(y, 3, 1, 1, count_include_pad=False), scale_factor=2
            )
            return self.last(torch.cat([z + skip[..., : z.shape[2]], wide], 1))

    torch.manual_seed(0)
    module, x = Denoiser().eval(), rng.standard_normal((2, 1, 201), "f")
    net, expected = exported(module, torch.zeros(1, 1, 32), 2), module(torch.from_numpy(x)).detach().numpy()
    assert_strictly_close(streamed(net, chunks_of(x, rng), flush=True)[0], expected, atol=1e-5)
    head, state = net.stream(x[..., :77])
    net, state = pickle.loads(pickle.dumps((net, state.select(1))))
    tail, _ = net.stream(x[1:, :, 77:], state, flush=True)
    assert_allclose(np.concatenate([head[1:], tail], 2), expected[1:], atol=1e-5)


def test_other_inputs_are_given_by_name(rng):
    text = """(float[n, 2, 1] gain, float[n, 2, t] x) => (float[n, 2, t] y, float[n, 2, u] z) {
        z = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)
        y = Mul(x, gain)
    }"""
    net, x, gain = (
        fc.Network.from_onnx(model_of(text)),
        rng.random((1, 2, 10), "f"),
        rng.random((1, 2, 1), "f"),
    )
    first, state = net.stream(x[..., :4], gain=gain)
    last, _ = net.stream(x[..., 4:], state, flush=True, gain=gain)
    for *pieces, expected in zip(first, last, net(gain, x), strict=True):
        assert_strictly_close(np.concatenate(pieces, 2), expected)
    with pytest.raises(ValueError, match="needs the inputs"):
        net.stream(x)
    with pytest.raises(TypeError, match="'x' must be float32"):
        net.stream(x.astype(float), gain=gain)


@pytest.mark.parametrize(
    ("nodes", "text"),
    [
        ("y = GlobalAveragePool(x)", "GlobalAveragePool node .*whole signal"),
        ("a = Constant <value_int = 2> () y = CumSum(x, a)", "CumSum node"),
        (
            "a = Constant <value_floats = [1.0, 1.0]> () y = InstanceNormalization(x, a, a)",
            "InstanceNormalization",
        ),
        ("a = NonZero(x) y = Cast <to = 1> (a)", "NonZero node"),
        ("a = Shape(x) b = Cast <to = 1> (a) c = ReduceMax(b) y = Div(x, c)", "ReduceMax node"),
        (
            'y = AveragePool <kernel_shape = [4], strides = [2], auto_pad = "SAME_LOWER"> (x)',
            "padding before",
        ),
    ],
)
def test_a_model_that_cannot_stream_is_refused_by_its_node(nodes, text):
    net = fc.Network.from_onnx(model_of(f"(float[1, 2, t] x) => (float[] y) {{ {nodes} }}"))
    with pytest.raises(ValueError, match=f"cannot stream.*{text}"):
        net.stream(np.ones((1, 2, 8), "f"))
