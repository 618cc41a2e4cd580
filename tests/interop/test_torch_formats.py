"""Accelerated modules give their results and gradients the strides that PyTorch does."""

import copy
import random

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from fastconv.interop.torch import accelerate  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

#: Each gives the same values with other strides.
LAYOUTS = [
    lambda t: t,
    lambda t: t.to(memory_format={4: torch.channels_last, 5: torch.channels_last_3d}.get(t.ndim)),
    lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda t: t[0].movedim(0, -1).contiguous().movedim(-1, 0)[None] if len(t) == 1 else t,
    lambda t: torch.cat([t, t], -1).movedim(1, -1).contiguous().movedim(-1, 1)[..., : t.shape[-1]],
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
]


def steps(tensor):
    """The strides that decide which views exist."""
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def results_and_gradients(module, x):
    results = torch.utils._pytree.tree_leaves(module(x))
    ones = [torch.ones(result.shape, dtype=x.dtype) for result in results]
    return [*results, *torch.autograd.grad(results, [x, *module.parameters()], ones)]


def assert_same_strides(plain, x):
    fast, x = accelerate(copy.copy(plain)), x.requires_grad_()
    found, expected = results_and_gradients(fast, x), results_and_gradients(plain, x)
    assert list(map(steps, found)) == list(map(steps, expected)), (plain, x.shape, x.stride())
    return found, expected


def test_an_image_that_was_permuted_and_given_a_batch_axis_can_be_flattened():
    x = torch.rand(32, 32, 3).permute(2, 0, 1)[None]
    assert accelerate(nn.Conv2d(3, 8, 3))(x).view(1, -1).shape == (1, 8 * 30 * 30)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular", "transposed"])
def test_convolutions(rank, mode):
    pick = random.Random(f"{rank}{mode}").choice
    for _ in range(60):
        groups, kernel = pick([1, 1, 2]), [pick([1, 2, 3]) for _ in range(rank)]
        sizes = (groups * pick([1, 3]), groups * pick([1, 2]), kernel)
        options = {"groups": groups, "dilation": pick([1, 2]), "dtype": pick([torch.float32, torch.float64])}
        if mode == "transposed":
            plain = getattr(nn, f"ConvTranspose{rank}d")(*sizes, pick([1, 2]), **options)
        else:
            plain = getattr(nn, f"Conv{rank}d")(*sizes, 1, pick([0, 1, "same"]), padding_mode=mode, **options)
        # PyTorch's own grouped convolution can crash on weights of the odder layouts.
        plain.weight = nn.Parameter(pick(LAYOUTS if groups == 1 else LAYOUTS[:2])(plain.weight.detach()))
        batch = pick([None, 1, 2, 16])
        x = pick(LAYOUTS)(torch.randn(batch or 1, sizes[0], *(5, 6, 7)[:rank], dtype=options["dtype"]))
        found, expected = assert_same_strides(plain, x if batch else x[0])
        assert found[0].stride() == expected[0].stride()  # the next layer reads those of size 1 too
        torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("layers", "bidirectional"), [(1, False), (2, True)])
def test_recurrent_layers(kind, dtype, batch_first, layers, bidirectional):
    plain = kind(4, 5, layers, batch_first=batch_first, bidirectional=bidirectional, dtype=dtype)
    x = torch.randn(3, 6, 4, dtype=dtype)
    for each in (x[0], x.transpose(0, 1), LAYOUTS[2](x), x):
        assert_same_strides(plain, each.detach())
