"""`accelerate` on CUDA models, against PyTorch's own modules."""

import copy

import pytest

pytest.importorskip("torch")
from torch import nn

from fastconv.interop.torch import accelerate, report


@pytest.fixture
def always(torch, monkeypatch):
    """Small layers run on fastconv too, and PyTorch's sums of small integers are exact."""
    from fastconv.interop.torch import _cuda

    monkeypatch.setattr(_cuda, "why_slower", lambda *_: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    _cuda._plan.cache_clear()


def twins(torch, module, shape, dtype="float32", is_last=False):
    """The module, its accelerated copy and an input, all of small integers."""
    torch.manual_seed(0)
    module, x = module.to("cuda", getattr(torch, dtype)), torch.randint(-1, 2, shape, device="cuda")
    for parameter in module.parameters():
        parameter.data.random_(-1, 2)
    if is_last:
        order = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        module, x = module.to(memory_format=order), x.contiguous(memory_format=order)
    return module, accelerate(copy.deepcopy(module)), x.to(getattr(torch, dtype))


def step(torch, module, x):
    """The result, and the gradients of all that wants one."""
    y = module(x)
    dy = (torch.arange(y.numel(), device="cuda") % 3 - 1).reshape(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [own for own in (x, *module.parameters()) if own.requires_grad], dy)


def assert_same(torch, plain, fast, x):
    got, expected = step(torch, fast, x), step(torch, plain, x)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)
    assert got[0].stride() == expected[0].stride()
    assert [entry.reason for entry in report(fast)] == [None]


LAYERS = {
    "depthwise": (lambda: nn.Conv2d(8, 8, 7, padding=3, groups=8), (2, 8, 9, 10)),
    "strided": (lambda: nn.Conv2d(6, 12, 3, 2, 1, groups=6, bias=False), (2, 6, 9, 10)),
    "wide groups": (lambda: nn.Conv2d(32, 32, 3, padding=2, dilation=2, groups=2), (2, 32, 6, 7)),
    "reflect": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), (2, 4, 5, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 8, 4, 2, 1, 1, groups=4), (2, 4, 5, 6)),
    "one pixel": (lambda: nn.Conv2d(4, 4, 3, padding=2, groups=4), (2, 4, 1, 1)),
    "signal": (lambda: nn.Conv1d(8, 8, 31, padding="same", groups=8), (2, 8, 40)),
    "volume": (lambda: nn.Conv3d(4, 4, 3, padding=1, groups=4), (1, 4, 3, 4, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_results_gradients_and_strides_are_pytorchs(torch, always, name, is_last, dtype):
    make, shape = LAYERS[name]
    plain, fast, x = twins(torch, make(), shape, dtype, is_last and len(shape) > 3)
    assert_same(torch, plain, fast, x.requires_grad_())
    with torch.no_grad():
        torch.testing.assert_close(fast(x), plain(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize("frozen", [(), ("weight",), ("bias",)])
def test_odd_inputs_and_frozen_parameters(torch, always, frozen):
    plain, fast, x = twins(torch, LAYERS["depthwise"][0](), (2, 8, 9, 10))
    for module in (plain, fast):
        for name in frozen:
            getattr(module, name).requires_grad_(False)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    for odd in (x, shifted.requires_grad_(), x[..., ::2], x[:1].expand(x.shape)):
        assert_same(torch, plain, fast, odd)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["depthwise", "wide groups", "transposed"])
def test_autocast(torch, always, dtype, name):
    plain, fast, x = twins(torch, LAYERS[name][0](), LAYERS[name][1])
    with torch.autocast("cuda", getattr(torch, dtype)):
        assert_same(torch, plain, fast, x.requires_grad_())


def test_second_derivatives_and_saved_tensors_on_the_host(torch, always):
    plain, fast, x = twins(torch, LAYERS["depthwise"][0](), (2, 8, 9, 10), is_last=True)
    found = []
    for module in (plain, fast):
        (dx,) = torch.autograd.grad(module(x.requires_grad_()).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(dx.sum(), module.weight))
    torch.testing.assert_close(*found)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        assert_same(torch, plain, fast, x)


@pytest.mark.parametrize("name", ["depthwise", "wide groups"])
def test_a_step_is_captured_in_a_graph_of_pytorchs(torch, always, name):
    plain, fast, x = twins(torch, LAYERS[name][0](), LAYERS[name][1], "float16")
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        step(torch, fast, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        results = step(torch, fast, x)
    for changed in (x, plain.weight.data, fast.weight.data):
        changed.neg_()
    graph.replay()
    torch.testing.assert_close(results, step(torch, plain, x), rtol=0, atol=1e-3)


def test_only_layers_that_gain_are_taken(torch):
    layers = nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 13, groups=64), nn.Conv2d(64, 64, 3, 8, groups=2)
    model = accelerate(nn.Sequential(*layers).cuda())
    model(torch.ones((32, 64, 72, 72), device="cuda"))
    assert [entry.on_fastconv for entry in report(model)] == [False, True, False]
    with pytest.raises(RuntimeError, match="type"):
        model[1](torch.ones((32, 64, 72, 72), device="cuda").half())
