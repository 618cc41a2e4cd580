"""Each operator that the back end translates, against eager PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from support.compiling import assert_same, compiled, left_to_pytorch, pieces  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def convolutions(x, w, v):
    return (
        *(F.conv2d(x, w, v, 2, (1, 0)), F.conv2d(x, w[:, :2, :2], padding="same", dilation=(1, 2), groups=2)),
        *(F.conv1d(x[0], w[:, :1, 0].expand(4, 6, 3), stride=[2]), F.conv1d(x[0, 0, :4], w[..., 0])),
        *(F.conv3d(x[:, :, None], w[:, :, None]), F.conv_transpose2d(x, w, v, 2, 1, 1)),
        F.conv_transpose1d(x[:, :, 0], w[:, :2, 0], None, 3, groups=2, dilation=2),
    )


def products_and_norms(x, w, v):
    return (
        *(
            F.linear(x[..., :4], w[..., 0, 0], v),
            x @ x.mT,
            torch.bmm(x[0], x[1].transpose(1, 2)),
            v.matmul(v),
        ),
        *(F.batch_norm(x, None, None, v, v, True), F.layer_norm(x, x.shape[2:], x[0, 0], eps=0.1)),
        *(F.group_norm(x, 2, v, v), F.instance_norm(x, weight=v), x.softmax(1), F.log_softmax(x, dim=-2)),
        *(x.mean(), x.sum((0, -1), keepdim=True), torch.mean(x, dim=[2, 3])),
    )


def pools(x, w, v):
    return (
        *(
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 1), dilation=2),
            F.max_pool1d(x[0], 2, ceil_mode=True),
        ),
        *(F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool3d(x, 2), F.adaptive_avg_pool2d(x, 1)),
        *(
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_avg_pool2d(x, (None, 9)),
            F.adaptive_avg_pool1d(x[0], 2),
        ),
        *(F.interpolate(x, scale_factor=1.7), F.interpolate(x, (9, 5), mode="bilinear", align_corners=True)),
        *(F.interpolate(x[0], scale_factor=0.6, mode="linear"), F.interpolate(x, size=w.shape[2:])),
    )


def activations(x, w, v):
    x = x.relu() - F.relu6(x.transpose(2, 3).mT - 0.5) * 3  # many are zero, where gradients have kinks
    return (
        *(F.relu(x), F.hardtanh(x, 0.0, 6.0), x.clamp(0, 1), torch.clamp(x, max=0.5), F.leaky_relu(x, 0.2)),
        *(F.elu(x, 0.5), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.hardswish(x)),
        *(F.hardsigmoid(x), x.sigmoid(), torch.tanh(x), F.prelu(x, v), F.prelu(x, v[:1]), F.glu(x, 1)),
        *(x.abs(), x.exp().log(), (x.square() + 1).sqrt(), (x**2 + 1).rsqrt(), x.sin(), x.cos(), -x),
        *(
            torch.add(x, v[:, None, None], alpha=2),
            1 - x,
            x.sub(1),
            2 / (x * x + 1),
            x.div(3).mul_(x),
            x.pow(3),
        ),
    )


def arrangements(x, w, v):
    first, second = x.chunk(2, 1)
    return (
        *(torch.cat([second, first], 1), torch.stack(x.split([1, 1]), -1), x.split(4, 3)[1] + 1),
        *(
            x.flatten(1, 2) * 2,
            x.unflatten(1, (2, -1)) * 2,
            x.permute(0, 3, 1, 2) + 1,
            x[1, ::2, None, -1] + 1,
        ),
        *(
            x.reshape(x.size(0), -1).t() + 1,
            x.unsqueeze(-1).squeeze((0, -1)) + 1,
            v.view(4, 1, 1).expand_as(x) * x,
        ),
        *(
            F.pad(x, (1, 2, -1, 3), value=2.0),
            F.pad(x, (2, 1, 0, 1), "reflect"),
            F.pad(x[0], (1, 3), "circular"),
        ),
        *(
            F.pad(x, (1, 1, 1, 1), mode="replicate"),
            F.pixel_shuffle(x, 2),
            F.dropout(x, training=False).clone(),
        ),
    )


def arguments(dtype=torch.float64, order=torch.contiguous_format):
    torch.manual_seed(0)
    torch.compiler.reset()
    x, w = (torch.randn(shape).to(dtype, memory_format=order) for shape in ((2, 4, 6, 7), (4, 4, 3, 3)))
    return x, w, torch.randn(4).to(dtype)


FUNCTIONS = [convolutions, products_and_norms, pools, activations, arrangements]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_strides_in_channels_last(function):
    given, fast = arguments(torch.float32, torch.channels_last), compiled(function, fullgraph=True)
    assert_same(fast(*given), function(*given))
    assert (len(pieces(fast)), left_to_pytorch(fast)) == (1, {})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_strides_and_gradients(function):
    given, fast = [own.requires_grad_() for own in arguments()], compiled(function, fullgraph=True)
    found, expected = fast(*given), function(*given)
    assert_same(found, expected)
    assert (len(pieces(fast)), left_to_pytorch(fast)) == (1, {})
    slopes = [torch.randn_like(y) for y in expected]
    gradients = (torch.autograd.grad(own, given, slopes, allow_unused=True) for own in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-7)  # PyTorch's hardsigmoid has a float32 slope


def test_strides_are_eager_where_dynamo_expects_others():
    def function(x, w, v):
        frames, volume = x[0].mT, x.unflatten(2, (2, 3))
        return (
            *(F.batch_norm(x[:, :, 0].mT.contiguous().mT, v, v * v).relu(), F.max_pool1d(frames, 2)),
            *(F.interpolate(frames, scale_factor=2), F.pad(volume, (1,) * 6, "replicate")),
        )

    given, fast = arguments(torch.float32, torch.channels_last), compiled(function)
    assert_same(fast(*given), function(*given))
    assert not left_to_pytorch(fast)


@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [
        ((5,), {"scale_factor": 1.1}, torch.float32),
        ((4, 5), {"scale_factor": 2.1}, torch.float32),
        ((14,), {"size": 46}, torch.float64),
    ],
)
def test_the_nearest_cell_is_pytorchs_where_its_kernels_disagree(shape, options, dtype):
    def function(x):
        return F.interpolate(x + 1, **options)

    torch.compiler.reset()
    x = torch.randn(1, 2, *shape, dtype=dtype)
    assert_same(compiled(function)(x), function(x))


def ties(x, w, v):
    x = x.relu()
    return x.amax(1), torch.maximum(x, x * x), F.hardtanh(x, 0.0, 1.0), torch.minimum(x, x * x)


def test_operators_with_other_gradients_at_ties_are_translated_only_for_inference():
    given, fast = arguments(), compiled(ties)
    assert_same(fast(*given), ties(*given))
    assert not left_to_pytorch(fast)
    x = given[0].requires_grad_()
    assert_same(*(torch.autograd.grad(sum(y.sum() for y in each(*given)), x) for each in (fast, ties)))
    assert {"amax", "maximum", "minimum", "hardtanh"} <= set(left_to_pytorch(fast))


def unusual(x, w, v):
    y = F.conv2d(x, w)
    return (
        *(
            F.interpolate(y, scale_factor=2, mode="bicubic"),
            F.avg_pool2d(y, 2, divisor_override=3),
            y.float() * 2,
        ),
        *(
            y.div(2, rounding_mode="floor"),
            y[:, [0, 2]],
            y[:0] + 1,
            y.sum(dtype=torch.float32),
            y.clamp(v[0]),
        ),
        *(F.softplus(y, 2), y * (y > 0), y.view(torch.int64) * 0, F.max_pool2d(y, 2, return_indices=True)),
    )


def test_unusual_arguments_stay_on_pytorch():
    given, fast = arguments(), compiled(unusual)
    assert_same(fast(*given), unusual(*given))
    assert pieces(fast) == ["conv2d"]


@torch.no_grad()
def test_bfloat16():
    pytest.importorskip("ml_dtypes")
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 5)
    x, model = arguments(torch.bfloat16)[0], nn.Sequential(*layers).bfloat16().eval()
    assert_same((fast := compiled(model))(x), model(x))
    assert not left_to_pytorch(fast)


@pytest.mark.parametrize(
    ("make", "shape", "state"),
    [
        (lambda: nn.LSTM(3, 4, 2, proj_size=2), (5, 3), [(2, 2), (2, 4)]),
        (lambda: nn.GRU(3, 4, bias=False, batch_first=True), (2, 5, 3), [(1, 2, 4)]),
        (lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True), (5, 2, 3), [(2, 2, 4)]),
    ],
)
def test_recurrent_modules_with_a_state(make, shape, state):
    torch.compiler.reset()
    model, (x, *parts) = make(), (torch.randn(own, requires_grad=True) for own in (shape, *state))
    fast, hx, outcomes = compiled(model, fullgraph=True), tuple(parts) if parts[1:] else parts[0], []
    with torch.no_grad():
        assert_same(fast(x, hx), model(x, hx))
    for each in (fast, model):
        loss = sum(y.square().sum() for y in tree_leaves(each(x, hx)))
        outcomes.append(torch.autograd.grad(loss, [x, *parts, *model.parameters()]))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)
    assert not left_to_pytorch(fast)
