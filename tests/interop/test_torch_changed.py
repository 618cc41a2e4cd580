"""A module that is changed after `accelerate` does what the plain module does, errors included."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from fastconv.interop.torch import accelerate  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ramp(*shape):
    return nn.Parameter(torch.arange(torch.Size(shape).numel(), dtype=torch.float64).sin().reshape(shape))


def outcome(module, x):
    try:
        torch.manual_seed(0)
        results = tree_leaves(module(x))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return [*results, *torch.autograd.grad(sum(result.square().sum() for result in results), x)]


def assert_follows(plain, changes, x):
    fast = accelerate(copy.deepcopy(plain.double()))
    fast(x)
    for module in (plain, fast):
        for name, value in changes.items():
            setattr(module, name, value)
    found, expected = outcome(fast, x), outcome(plain, x)
    if isinstance(expected, str):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 6, 3, padding="same"),
        lambda: nn.Conv2d(4, 6, 3, padding=1),
        lambda: nn.Conv2d(4, 6, 3, padding="same", padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1),
    ],
)
@pytest.mark.parametrize(
    "changes",
    [
        *({"dilation": value} for value in ((2, 2), 3, [1, 2], (2,), 0, 1.5)),
        *({"stride": value} for value in ((2, 1), 3, (1, 1, 1), 0)),
        *({"padding": value} for value in ("valid", "same", "full", 2, (0, 2), (-1, 0))),
        *({"padding_mode": value} for value in ("zeros", "circular", "constant", "symmetric")),
        *(
            {"weight": ramp(*shape)}
            for shape in ((6, 4, 7, 7), (4, 6, 2, 5), (6, 4, 4, 2), (6, 4, 3), (5, 4, 3, 3))
        ),
        *({"bias": value} for value in (None, ramp(1), ramp(5))),
        *({"output_padding": value} for value in ((1, 0), (2, 2), (-1, 0))),
        {"groups": 2, "weight": ramp(6, 2, 3, 3)},
        {"groups": 4, "weight": ramp(6, 1, 3, 3)},
        {"groups": 0},
        {"kernel_size": (5,)},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_convolutions(make, changes):
    assert_follows(make(), changes, ramp(2, 4, 9, 8))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    "changes",
    [
        {"batch_first": True},
        {"dropout": 0.5},
        {"nonlinearity": "relu"},
        *({"mode": value} for value in ("RNN_RELU", "GRU", "LSTM")),
        *({"num_layers": value} for value in (1, 3)),
        {"bidirectional": False},
        {"bidirectional": False, "num_layers": 4},
        {"bias": False},
        {"input_size": 3},
        {"hidden_size": 4},
        {"proj_size": 2},
        {"bias_hh_l0": None},
        *({"weight_hh_l1": ramp(rows, 5)} for rows in (5, 15, 20)),
    ],
    ids=lambda changes: "-".join(changes),
)
def test_recurrent_layers(kind, changes):
    assert_follows(kind(4, 5, 2, bidirectional=True), changes, ramp(3, 2, 4))


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_change_between_the_passes_leaves_the_gradients_alone(mode):
    plain, x = nn.Conv1d(2, 2, 4, padding="same", padding_mode=mode).double(), ramp(1, 2, 9)
    gradients = []
    for module in (accelerate(copy.deepcopy(plain)), plain):
        y = module(x)
        module.dilation, module.padding_mode = (2,), "circular"
        gradients.append(torch.autograd.grad(y.square().sum(), x, create_graph=True))
    torch.testing.assert_close(*gradients)
