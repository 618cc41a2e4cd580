"""`torch.compile(model, backend="fastconv")` against eager PyTorch."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from support.compiling import assert_same, compiled, left_to_pytorch, pieces  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import rnn  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from fastconv._planner import cache  # noqa: E402
from fastconv.interop.torch import accelerate, report  # noqa: E402
from fastconv.interop.torch._compile import weights  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def programs(monkeypatch):
    """Gets an entry for each program that is compiled for inference."""
    seen, lower = [], cache.lower
    monkeypatch.setattr(cache, "lower", lambda *args: seen.append(1) or lower(*args))
    return seen


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


class Reader(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(10, 3)
        self.rnn = kind(8, 5, 2, batch_first=True, bidirectional=True, **options)

    def forward(self, x):
        batch, channels, _, width = x.shape
        self.rnn.flatten_parameters()
        y, state = self.rnn(self.block(x).mean(2).view(batch, channels, width).transpose(1, 2))
        return self.head(y), y, state


@torch.no_grad()
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_model_with_an_lstm_is_one_piece(order):
    model = Reader().eval().to(memory_format=order)
    fast, x = compiled(model, fullgraph=True), torch.randn(2, 8, 6, 7).to(memory_format=order)
    assert_same(fast(x), model(x))
    kind = "conv2d, batch_norm, iadd, relu_, mean, recurrence, linear"
    assert list(report(fast)) == [("graph 0/0: block.conv to head", kind, None)]


@torch.no_grad()
def test_new_sizes_need_neither_a_new_graph_nor_a_new_program(programs):
    model = Reader(nn.GRU).eval()
    fast = compiled(model, dynamic=True)
    for batch, width in ((3, 20), (3, 21), (4, 22), (3, 23), (4, 20)):
        x = torch.randn(batch, 8, 9, width)
        assert_same(fast(x), model(x))
    assert (len(pieces(fast)), left_to_pytorch(fast)) == (1, {})
    assert len(programs) <= 2


def test_other_back_ends_still_stop_at_a_recurrent_module():
    compiled(nn.Identity())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(nn.LSTM(2, 2), backend="eager", fullgraph=True)(torch.ones(3, 2))


@pytest.mark.parametrize(
    "lengths", [[[5, 3, 2], [4, 4], [3]], [[2, 5, 3], [1, 4]]], ids=["sorted", "unsorted"]
)
def test_packed_sequences(lengths):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(3, 4, 2, dropout=0.5), nn.Linear(4, 2)

        def forward(self, x, own):
            y, (h, _) = self.lstm(rnn.pack_padded_sequence(x, own, enforce_sorted=len(lengths) == 3))
            last = self.head(h[-1]).view(len(h[0]), -1)
            return self.head(rnn.pad_packed_sequence(y)[0]), last

    fast = compiled(model := Tagger())
    for own in lengths:
        x, outcomes = torch.randn(5, len(own), 3), []
        for each in (fast, model):
            torch.manual_seed(1)
            y, last = each(x, torch.tensor(own))
            outcomes.append([y, last, torch.autograd.grad(y.sum() + last.sum(), list(model.parameters()))])
        assert_same(*outcomes)
    assert "recurrence" in pieces(fast)


def test_bad_input_raises_pytorchs_error():
    with pytest.raises(RuntimeError, match="Expected 2, got 3"):
        compiled(nn.GRU(2, 2))(torch.ones(4, 1, 3))
    with pytest.raises(Exception, match="fastconv takes no mode"):
        compiled(nn.Linear(2, 2), mode="max-autotune")(torch.ones(2))


@torch.no_grad()
def test_an_accelerated_model_is_fused_too():
    model, x = Reader().eval(), torch.randn(2, 8, 6, 7)
    fast = compiled(accelerate(copy.deepcopy(model)))
    assert_same(fast(x), model(x))
    assert (len(pieces(fast)), left_to_pytorch(fast)) == (1, {})


@torch.no_grad()
def test_what_is_unknown_stays_on_pytorch_and_is_reported():
    def function(x, w):
        y = functional.conv1d(x, w).relu().cumsum(2)
        return functional.conv1d(functional.dropout(y), w).sort()[0] + 1

    fast, arguments, outcomes = compiled(function), (torch.randn(2, 3, 9), torch.randn(3, 3, 2)), []
    for each in (fast, function):
        torch.manual_seed(1)
        outcomes.append(each(*arguments))
    assert_same(*outcomes)
    assert pieces(fast) == ["conv1d, relu", "conv1d"]
    assert list(left_to_pytorch(fast)) == ["cumsum", "dropout", "sort", "add"]
    assert "PyTorch   cumsum: fastconv has no such operator" in str(report(fast))


def view_of_an_input(x, w):
    y = x.view(-1)
    x.relu_()
    return y + 1, functional.conv2d(x, w)


def view_of_a_result(x, w):
    z = functional.conv2d(x, w)
    y = z.view(-1)
    z.relu_()
    return y + 1, z


def change_through_a_view(x, w):
    z = functional.conv2d(x, w)
    z[:, :1].mul_(2)
    z[0] = 3
    return functional.conv2d(z, w)


def change_after_a_copy(x, w):
    z = functional.conv2d(x, w)
    copied, before = z.transpose(2, 3).reshape(-1), z * 2
    functional.relu(z, inplace=True)
    return copied, before, z * 2


def old_names(x, w):
    z = functional.conv2d(x, w)
    before, same = z + 1, z.relu_()
    same *= 2
    return z, same, before, z + 1


def input_changed_between_reads(x, w):
    before = functional.conv2d(x, w)
    w.mul_(2)
    x += before
    return before, functional.conv2d(x, w), x


def strides_changed_in_place(x, w):
    return functional.conv2d(functional.conv2d(x, w), w, padding=(1, 0))[..., :5, :].add(1).transpose_(2, 3)


def views_among_results(x, w):
    z = functional.conv2d(x, w)
    return (
        z[:, 1:],
        z.permute(0, 2, 3, 1),
        z.contiguous(),
        *z.chunk(2),
        x[0],
        z[:1].expand(3, -1, -1, -1),
        z.clone(),
    )


@pytest.mark.parametrize(
    "function",
    [
        *(view_of_an_input, view_of_a_result, change_through_a_view, change_after_a_copy),
        *(old_names, input_changed_between_reads, strides_changed_in_place, views_among_results),
    ],
)
def test_aliasing_and_mutation(function):
    given, outcomes, sharing = (torch.randn(2, 3, 4, 5), torch.randn(3, 3, 1, 1)), [], []
    for each in (fast := compiled(function), function):
        arguments = copy.deepcopy(given)
        outcomes.append(tensors := tree_leaves([arguments, each(*arguments)]))
        starts = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        sharing.append(
            [(starts.index(at), own.storage_offset()) for at, own in zip(starts, tensors, strict=True)]
        )
    assert_same(*outcomes)
    assert sharing[0] == sharing[1]
    assert pieces(fast)


@torch.no_grad()
def test_every_change_of_a_weight_is_seen_by_the_next_call(monkeypatch):
    monkeypatch.setattr(weights, "MOST_WASTED", 100)
    model, x = Reader().eval(), torch.randn(2, 8, 6, 7)
    conv, norm, fast = model.block.conv, model.block.norm, compiled(model)
    early = conv.weight.detach().numpy()
    changes = [
        lambda: early.__setitem__((7, 7, 2, 2), 9),
        lambda: conv.weight.data.fill_(0.05),
        lambda: norm.running_mean.data.add_(1),
        lambda: model.rnn.bias_hh_l1_reverse.data.neg_(),
        lambda: model.head.weight.data.mul_(2),
        lambda: setattr(conv.weight, "data", torch.randn(8, 8, 3, 3)),
        lambda: setattr(norm, "bias", nn.Parameter(torch.randn(8))),
        lambda: model.load_state_dict(Reader().state_dict()),
    ]
    first = fast(x)
    kept = copy.deepcopy(first)
    for change in changes:
        change()
        assert_same(fast(x), model(x))
    assert_same(first, kept)


@torch.no_grad()
def test_weights_that_keep_changing_are_compiled_again_only_once_they_are_steady(programs):
    model, x = Block().eval(), torch.randn(2, 8, 6, 7)
    fast = compiled(model)
    for _ in range(10):
        model.conv.weight.data.mul_(1.1)
        assert_same(fast(x), model(x))
    assert len(programs) == weights.MOST_WASTED + 1
    for _ in range(2 * weights.STEADY_CALLS):
        fast(x)
    assert len(programs) == weights.MOST_WASTED + 2


@torch.no_grad()
def test_modules_that_share_a_graph_keep_their_own_weights_and_free_them(programs):
    models, x = [Block().eval() for _ in range(2)], torch.randn(2, 8, 6, 7)
    for model in models * 3:
        assert_same(compiled(model)(x), model(x))
    assert len(programs) == 2
    assert len(pieces(models[1])) == 1
    storage = weakref.ref(model.conv.weight.untyped_storage())
    del models, model
    gc.collect()
    assert storage() is None


def steps(model, inputs, call=lambda model, x: model(x)[0]):
    optimizer, outcome = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1), []
    for x in inputs:
        optimizer.zero_grad()
        torch.manual_seed(1)
        y = call(model, x := x.clone().requires_grad_())
        y.relu_().square().mean().backward()
        optimizer.step()
        outcome += [y, x.grad]
    return outcome, list(model.state_dict().values())


@pytest.mark.parametrize(("kind", "dropout"), [(nn.LSTM, 0), (nn.GRU, 0.5)])
def test_training_with_changing_sizes(kind, dropout):
    model = Reader(kind, dropout=dropout).double()
    fast = compiled(copy.deepcopy(model))
    inputs = [torch.randn(3, 8, 4, width).double() for width in ((6,) if dropout else (6, 7, 9))]
    assert_same(steps(fast, inputs), steps(model, inputs))
    assert set(left_to_pytorch(fast)) == set()


@pytest.mark.parametrize("backend", ["fastconv", "eager"])
def test_a_compiled_step_that_calls_backward_compiles_none_of_fastconv(backend, monkeypatch):
    def step(model, x):
        model(x)[0].sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    model, x, traced = Reader().double(), torch.randn(3, 8, 4, 5).double(), []
    fast, compile_frame = accelerate(copy.deepcopy(model)), torch._dynamo.convert_frame._compile
    monkeypatch.setattr(
        torch._dynamo.convert_frame,
        "_compile",
        lambda code, *args, **options: traced.append(code.co_name) or compile_frame(code, *args, **options),
    )
    assert_same(torch.compile(step, backend=backend)(fast, x), step(model, x))
    assert "step" in traced
    assert not {"backward", "_recur", "why_not"} & set(traced)


def test_running_statistics_that_are_read_in_the_graph_are_read_after_their_update():
    def function(x, mean, var):
        return functional.batch_norm(x, mean, var, training=True) + mean, var

    given, fast = (torch.randn(5, 3), torch.zeros(3), torch.ones(3)), compiled(function)
    assert_same(*(each(*copy.deepcopy(given)) for each in (fast, function)))
    assert "other uses" in left_to_pytorch(fast)["batch_norm"]


def test_checkpointing():
    def call(model, x):
        return checkpoint(model, x, use_reentrant=False)

    model, inputs = Block().double(), [torch.randn(3, 8, 4, 5).double()]
    assert_same(steps(compiled(copy.deepcopy(model)), inputs, call), steps(model, inputs, call))


def test_second_derivatives_and_two_forward_passes_before_a_backward_one():
    def call(model, x):
        (slope,) = torch.autograd.grad((model(x) * model(2 * x)).sum(), x, create_graph=True)
        return slope + 0

    model, inputs = Block().double(), [torch.randn(3, 8, 4, 5).double()]
    assert_same(steps(compiled(copy.deepcopy(model)), inputs, call), steps(model, inputs, call))


def test_only_what_a_gradient_reaches_gets_one():
    def function(x, a, b, frozen):
        return x @ a, x @ b, (x @ frozen).sum()

    a, b = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    results = compiled(function)(x := torch.randn(2, 3), a, b, torch.randn(3, 3))
    assert [y.requires_grad for y in results] == [True, True, False]
    results[0].sum().backward()
    torch.testing.assert_close(a.grad, x.sum(0)[:, None].expand(3, 3))
    assert b.grad is None


def test_an_input_may_change_before_backward_only_if_it_may_eagerly():
    fast, w = compiled(lambda x, w, skip: (x @ w + skip.relu()).tanh()), torch.randn(3, 3, requires_grad=True)
    x, leaf = torch.randn(2, 3), torch.randn(2, 3, requires_grad=True)
    y = fast(x, w, skip := leaf.clone())
    skip.neg_()
    expected = torch.autograd.grad((x @ w + leaf.relu()).tanh().sum(), [w, leaf])
    assert_same(torch.autograd.grad(y.sum(), [w, leaf], retain_graph=True), expected)
    x.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_residual_may_be_added_in_place_where_eager_layers_do_not_save_it():
    def function(x, w, frozen):
        x = x.cumsum(1)
        x += functional.conv1d(x, w, padding="same")
        x += functional.linear(x, frozen)
        return x

    x, w = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 5), (3, 3, 2)))
    frozen, fast = torch.randn(5, 5), compiled(function)
    assert_same(*(torch.autograd.grad(each(x, w, frozen).sum(), w) for each in (fast, function)))
    assert pieces(fast) == ["conv1d", "linear"]


def test_autocast_stays_on_pytorch():
    model, x = Block().eval(), torch.randn(2, 8, 6, 7)
    with torch.autocast("cpu"):
        torch.testing.assert_close((fast := compiled(model))(x), model(x), rtol=0, atol=0)
    assert not pieces(fast)
