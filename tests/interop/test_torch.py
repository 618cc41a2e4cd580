"""`accelerate` against the same models in plain PyTorch."""

import copy
import gc
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.adapters import spy_on
from support.processes import run_python

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, rnn  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import fastconv as fc  # noqa: E402
from fastconv.interop.torch import _conv, _recurrent, accelerate  # noqa: E402

NAMES = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]
SMALL = {
    "conv": (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), (2, 2, 4, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 2, 3, 2, 1, 1), (2, 2, 4)),
    "lstm": (lambda: nn.LSTM(2, 2), (3, 2, 2)),
    "gru": (lambda: nn.GRU(2, 2, 2, batch_first=True), (2, 3, 2)),
}


class Scaled(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Gets an entry for each forward pass on fastconv."""
    torch.manual_seed(0)
    seen = []
    for owner, name in ((_conv, "forward"), (_recurrent.Stack, "arguments")):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, function=function: seen.append(1) or function(*args))
    return seen


@pytest.fixture(params=SMALL)
def small(request):
    """A plain module, its accelerated copy and an input."""
    make, shape = SMALL[request.param]
    plain = make().double()
    return (
        plain,
        accelerate(copy.deepcopy(plain)),
        torch.randn(shape, dtype=torch.float64, requires_grad=True),
    )


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def first(tree):
    return floats(tree)[0]


def results_and_gradients(model, *args, **options):
    args, options = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), (args, options)
    )
    torch.manual_seed(1)
    results = floats(model(*args, **options))
    loss = sum((result * torch.randn(result.shape)).sum() for result in results)
    inputs = [*floats((args, options)), *(p for p in model.parameters() if p.requires_grad)]
    return [*results, *torch.autograd.grad(loss, inputs, allow_unused=True)]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        scale = float(theirs.detach().abs().max()) if theirs.numel() else 0
        tolerance = 1e-10 if theirs.dtype == torch.float64 else 1e-4
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(scale, 1e-2))


def assert_agrees(plain, *args, **options):
    fast = accelerate(copy.deepcopy(plain))
    expected = results_and_gradients(plain, *args, **options)
    assert_close(results_and_gradients(fast, *args, **options), expected)
    with torch.inference_mode():
        torch.manual_seed(1)
        results = floats(fast(*args, **options))
        assert_close(results, expected[: len(results)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*NAMES, "RNN", "LSTM", "GRU"])
def test_pytorchs_module_samples(name, calls):
    samples = pytest.importorskip("torch.testing._internal.common_modules")
    (info,) = (info for info in samples.module_db if info.module_cls is getattr(nn, name))
    cases = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=False, training=True)
    for case in cases:
        made, given = case.constructor_input, case.forward_input
        assert_agrees(info.module_cls(*made.args, **made.kwargs), *given.args, **given.kwargs)
    assert len(calls) >= len(cases) > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_operator_samples(name, calls):
    samples = pytest.importorskip("torch.testing._internal.common_methods_invocations")
    operator = "nn.functional." + name.lower().replace("transpose", "_transpose")
    info = next(info for info in samples.op_db if info.name == operator)
    cases = list(info.sample_inputs("cpu", torch.float64))
    for case in cases:
        (w, bias), groups = case.args, case.kwargs.get("groups", 1)
        channels = (w.shape[1] * groups, w.shape[0])[:: -1 if "Transpose" in name else 1]
        module = getattr(nn, name)(*channels, w.shape[2:], bias=bias is not None, **case.kwargs).double()
        module.load_state_dict({"weight": w} if bias is None else {"weight": w, "bias": bias})
        assert_agrees(module, case.input)
    assert len(calls) >= len(cases) > 0


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (2, 1)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding_modes(mode, padding, calls):
    assert_agrees(nn.Conv2d(4, 6, (4, 3), 1, padding, (1, 2), 2, padding_mode=mode), torch.randn(2, 4, 7, 8))
    assert len(calls) == 2


def test_output_size_and_frozen_weights():
    module = nn.ConvTranspose2d(3, 4, 3, 3, 1)
    assert_agrees(module, torch.randn(2, 3, 4, 5), output_size=(12, 14))
    for module in (nn.ConvTranspose1d(3, 4, 3), nn.Conv1d(3, 4, 3)):
        module.weight.requires_grad_(False)
        assert_agrees(module, torch.randn(3, 5))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dropout", [0, 0.4])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {"proj_size": 3}), (nn.GRU, {}), (nn.RNN, {"nonlinearity": "relu"})]
)
def test_deep_networks_with_dropout_and_unsorted_sequences(kind, options, packed, dropout, calls):
    module = kind(4, 5, 3, batch_first=True, bidirectional=True, dropout=dropout, **options)
    x, h = torch.randn(4, 6, 4), torch.randn(6, 4, 5)
    if packed:
        x = rnn.pack_padded_sequence(x, [2, 6, 1, 4], batch_first=True, enforce_sorted=False)
    assert_agrees(module, x, (torch.randn(6, 4, 3), h) if kind is nn.LSTM else h)
    assert len(calls) == (6 if dropout else 2)


@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize("w_last", [False, True])
@pytest.mark.parametrize(("channels", "kernel", "groups"), [(4, 3, 1), (4, 1, 1), (4, 3, 4), (1, 3, 1)])
def test_results_have_pytorchs_memory_format(x_last, w_last, channels, kernel, groups):
    formats = (torch.contiguous_format, torch.channels_last)
    plain = nn.Conv2d(channels, 8, kernel, groups=groups).to(memory_format=formats[w_last])
    x = torch.randn(2, channels, 6, 7).to(memory_format=formats[x_last])
    assert accelerate(copy.deepcopy(plain))(x).stride() == plain(x).stride()


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_large_results_are_ordinary_tensors_too(order):
    plain, x = nn.Conv2d(16, 16, 1), torch.randn(1, 16, 256, 257).to(memory_format=order)
    assert_agrees(plain, x)
    y = accelerate(plain)(x).relu_()
    assert y.is_contiguous(memory_format=order)
    assert y.data_ptr() % 64 == 0


def test_activations_are_not_copied(monkeypatch):
    forward, data, weights = (
        spy_on(monkeypatch, name) for name in ("conv", "conv_backward_data", "conv_backward_weights")
    )
    x = torch.randn(2, 9, 9, 4, requires_grad=True).permute(0, 3, 1, 2)
    y = accelerate(nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"))(x)
    (dx,) = torch.autograd.grad(y, x, dy := torch.randn_like(y))
    arrays = [forward[0][0][0], forward[0][1]["out"], data[0][0][0], data[0][1]["out"], *weights[0][0][:2]]
    assert [array.ctypes.data for array in arrays] == [t.data_ptr() for t in (x, y, dy, dx, x, dy)]


def test_training_sees_each_update_and_keeps_the_state_dict(small, calls):
    plain, fast, x = small
    assert repr(fast) == repr(plain)
    assert accelerate(fast) is fast
    for model in (plain, fast):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            y = first(model(x))
            (y.relu_() if model is fast else y.relu()).square().sum().backward()
            optimizer.step()
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert_close(fast.state_dict().values(), plain.state_dict().values())
    assert len(calls) == 3


def test_second_derivatives_of_a_module_used_twice(small):
    def penalty_gradients(model):
        loss = first(model(first(model(x)).tanh())).square().sum()
        slopes = torch.autograd.grad(loss, inputs := [x, *model.parameters()], create_graph=True)
        return [*slopes, *torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)]

    plain, fast, x = small
    assert_close(penalty_gradients(fast), penalty_gradients(plain))


@pytest.mark.filterwarnings("ignore")
def test_batched_and_forward_derivatives(small):
    _, fast, x = small
    assert torch.autograd.gradcheck(
        lambda x: first(fast(x)), x, check_batched_grad=True, check_forward_ad=True
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(small, reentrant):
    plain, fast, x = small
    checkpoint(lambda x: first(fast(x)), x, use_reentrant=reentrant).sum().backward()
    assert_close([x.grad], torch.autograd.grad(first(plain(x)).sum(), x))


def test_an_input_changed_before_backward_is_noticed(small):
    _, fast, x = small
    y = first(fast(changed := x.clone()))
    changed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_tape_is_kept_until_backward_and_no_longer(monkeypatch):
    tapes, vjp = [], fc.vjp

    def watched(*args, **options):
        result, backward = vjp(*args, **options)
        tapes.append(weakref.ref(backward))
        return result, backward

    monkeypatch.setattr(fc, "vjp", watched)
    loss = accelerate(nn.GRU(2, 3))(torch.ones(4, 2))[0].sum()
    gc.collect()
    loss.backward(retain_graph=True)
    loss.backward()
    assert [tape() for tape in tapes] == [None]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["meta", "float16", "autocast", "func", "trace", "script", "export", "empty"])
def test_what_fastconv_cannot_take_runs_on_pytorch(small, way, calls):
    def run(model):
        if way in ("meta", "float16"):
            to = "meta" if way == "meta" else torch.float16
            return model.to(to)(x.to(to))
        if way == "autocast":
            with torch.autocast("cpu"):
                return model(x)
        if way == "func":
            return torch.func.grad(lambda x: first(model(x)).sum())(x)
        if way == "empty":
            return model(x[:, :0] if isinstance(model, nn.LSTM) else x[:0])
        if way == "export":
            return torch.export.export(model, (x,)).module()(x + 1)
        return (
            torch.jit.script(nn.Sequential(model))
            if way == "script"
            else torch.jit.trace(model, x, check_trace=False)
        )(x + 1)

    plain, fast, x = small
    torch.testing.assert_close(run(fast), run(plain), rtol=0, atol=0)
    assert not calls


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (nn.Conv1d(2, 3, 3), [torch.ones(1, 3, 5)]),
        (nn.Conv1d(2, 3, 3), [torch.ones(1, 2, 2)]),
        (nn.Conv1d(2, 3, 3), [torch.ones(1, 2, 5).double()]),
        (nn.Conv1d(2, 3, 3), [np.ones((1, 2, 5), "f")]),
        (nn.Conv1d(2, 3, 3, padding=2, padding_mode="reflect"), [torch.ones(2, 2)]),
        (nn.ConvTranspose2d(2, 3, 3), [torch.ones(2, 5)]),
        (nn.GRU(2, 3), [torch.ones(4, 1, 3)]),
        (nn.GRU(2, 3), [torch.ones(4, 1, 2), torch.ones(1, 2, 3)]),
        (nn.LSTM(2, 3), [torch.ones(4, 2), (torch.ones(1, 1, 3),) * 2]),
    ],
)
def test_bad_input_raises_pytorchs_error(module, inputs):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        module(*inputs)
    with pytest.raises(expected.type) as found:
        accelerate(copy.deepcopy(module))(*inputs)
    assert str(found.value) == str(expected.value)


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match="Module, got dict"):
        accelerate({})


def test_subclasses_and_lazy_modules_run_and_pickle(calls):
    fast = accelerate(nn.Sequential(Scaled(2, 3, 3), nn.LazyConv1d(4, 1), nn.LSTM(3, 2)))
    plain = nn.Sequential(Scaled(2, 3, 3), nn.Conv1d(3, 4, 1), nn.LSTM(3, 2))
    fast(x := torch.randn(2, 2, 5))
    plain.load_state_dict(fast.state_dict())
    torch.save(fast, file := io.BytesIO())
    for model in (fast, copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        calls.clear()
        assert_close(floats(model(x)), floats(plain(x)))
        assert len(calls) == 3


def test_parametrized_weights(calls):
    plain, x = parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), torch.randn(2, 2, 5)
    assert_agrees(plain, x)
    fast = parametrize.remove_parametrizations(accelerate(copy.deepcopy(plain)), "weight")
    assert_close([fast(x)], [plain(x)])
    assert len(calls) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_both_libraries_share_one_pool_of_threads_in_either_order_of_imports():
    program = """
        import os, {imports}
        from fastconv.interop.torch import accelerate
        torch.set_num_threads(3)
        x = torch.ones(4, 16, 64, 64, requires_grad=True)
        model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 5), torch.nn.GELU())
        model(x).sum().backward()
        threads = set(os.listdir("/proc/self/task"))
        accelerate(model)(x).sum().backward()
        print(set(os.listdir("/proc/self/task")) == threads)
    """
    programs = [program.format(imports=names) for names in ("torch, fastconv", "fastconv, torch")]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run_python, programs)) == ["True", "True"]
