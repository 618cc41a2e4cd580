"""Accelerated models with `restore`, `report`, bfloat16 and PyTorch's own tools."""

import abc
import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize  # noqa: E402

from fastconv.interop.torch import accelerate, report, restore  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
        self.up, self.lstm = nn.ConvTranspose2d(4, 4, 2, 2), nn.LSTM(4, 5)

    def forward(self, x):
        return self.lstm(self.up(self.relu(self.norm(self.conv(x)))).mean(2).permute(2, 0, 1))[0]


@pytest.fixture
def pair():
    torch.manual_seed(0)
    plain = Reader().eval()
    return plain, accelerate(copy.deepcopy(plain)), torch.randn(2, 3, 5, 6)


def events(call):
    with torch.profiler.profile() as profile:
        call()
    names = {
        event.name.removeprefix("fastconv::") for event in profile.events() if "fastconv::" in event.name
    }
    return names - {"convolution", "convolution_backward"}


FORWARD = {"conv2d", "conv_transpose2d", "lstm"}
BOTH = FORWARD | {f"{name}_backward" for name in FORWARD}


def test_the_profiler_names_each_pass(pair):
    _, fast, x = pair
    assert events(lambda: fast(x).sum().backward()) == BOTH


def test_restore_gives_every_class_back():
    class Abstract(nn.Conv1d, abc.ABC):
        pass

    model = nn.Sequential(
        Abstract(2, 2, 1), parametrizations.weight_norm(nn.Conv1d(2, 2, 1)), nn.LazyConv1d(2, 1)
    )
    x = torch.randn(1, 2, 3)
    y = accelerate(model)(x)
    assert restore(model) is model
    assert not events(lambda: torch.testing.assert_close(model(x), y))
    parametrize.remove_parametrizations(model[1], "weight")
    assert [id(type(module)) for module in model] == [id(Abstract), id(nn.Conv1d), id(nn.Conv1d)]


def test_report_follows_the_modules_and_their_latest_call(pair):
    plain, fast, x = pair

    def reasons(model):
        return {entry.name: entry.reason for entry in report(model)}

    assert [entry.name for entry in report(fast) if entry.on_fastconv] == ["conv", "up", "lstm"]
    assert "only convolutions" in reasons(fast)["norm"]
    assert reasons(plain)["conv"] == "it is not accelerated"
    with torch.autocast("cpu"):
        fast.conv(x)
    assert "conv  PyTorch   Conv2d: autocast is on" in str(report(fast))
    fast(x)
    assert reasons(fast)["conv"] is None
    assert reasons(fast.to("meta"))["lstm"] == "a tensor is on meta"


def test_bfloat16_is_within_its_rounding_of_float64():
    pytest.importorskip("ml_dtypes")
    torch.manual_seed(0)
    cases = [
        (nn.Conv2d(4, 8, 3), (2, 4, 6, 6)),
        (nn.ConvTranspose1d(4, 2, 3, 2), (2, 4, 5)),
        (nn.GRU(4, 5), (3, 2, 4)),
    ]
    for module, shape in cases:
        outcomes, x = [], torch.randn(shape).bfloat16()
        for model in (accelerate(module.bfloat16()), restore(copy.deepcopy(module)).double()):
            inputs = [x.to(next(model.parameters()).dtype).requires_grad_(), *model.parameters()]
            y = torch.utils._pytree.tree_leaves(model(inputs[0]))[0].relu_()
            outcomes.append([y, *torch.autograd.grad(y.square().sum(), inputs)])
        assert report(module)[0].on_fastconv
        for found, expected in zip(*outcomes, strict=True):
            assert found.dtype == torch.bfloat16
            assert (found - expected).abs().max() <= 2**-6 * expected.abs().max()


def test_fx_keeps_the_modules_whole_and_accelerated(pair):
    plain, fast, x = pair
    traced = torch.fx.symbolic_trace(fast)
    assert traced.code == torch.fx.symbolic_trace(plain).code
    assert events(lambda: torch.testing.assert_close(traced(x), plain(x))) == FORWARD


def test_fused_modules_stay_accelerated(pair):
    plain, fast, x = pair
    fused = torch.ao.quantization.fuse_modules(fast, ["conv", "norm", "relu"])
    assert isinstance(fused.norm, nn.Identity)
    assert events(lambda: torch.testing.assert_close(fused(x), plain(x))) == FORWARD


def quantize_static(model, x):
    quantization = torch.ao.quantization
    model = quantization.QuantWrapper(nn.Sequential(model.conv, model.norm, model.relu)).eval()
    model = quantization.fuse_modules(model, ["module.0", "module.1", "module.2"])
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(x)
    return quantization.convert(model)


def quantize_fx(model, x):
    from torch.ao.quantization import QConfigMapping, default_qconfig, quantize_fx

    model = nn.Sequential(model.conv, model.norm, model.relu, model.up).eval()
    prepared = quantize_fx.prepare_fx(model, QConfigMapping().set_global(default_qconfig), (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)


def quantize_dynamic(model, x):
    return torch.ao.quantization.quantize_dynamic(model, {nn.LSTM})


@pytest.mark.parametrize("quantize", [quantize_static, quantize_fx, quantize_dynamic])
def test_quantization_gives_what_it_gives_for_the_plain_model(pair, quantize):
    plain, fast, x = pair
    found, expected = quantize(fast, x), quantize(plain, x)
    kinds = [[type(module).__module__ for module in model.modules()] for model in (found, expected)]
    assert kinds[0] == kinds[1]
    assert any("quantized" in kind for kind in kinds[0])
    torch.testing.assert_close(found(x), expected(x), atol=0.05, rtol=0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_back_ends_of_torch_compile_run_it_on_fastconv(pair, backend):
    plain, fast, x = pair
    torch.compiler.reset()
    compiled, x = torch.compile(fast, backend=backend), x.to(memory_format=torch.channels_last)
    outcomes = [
        [y := model(x), *torch.autograd.grad(y.sum(), list(model.parameters()))]
        for model in (compiled, plain)
    ]
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)
    assert events(lambda: compiled(x).sum().backward()) == BOTH


def test_strict_export_sees_pytorchs_operators(pair):
    _, fast, x = pair
    assert "fastconv" not in torch.export.export(fast, (x,), strict=True).graph_module.code
