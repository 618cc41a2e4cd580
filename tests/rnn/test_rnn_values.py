"""Both passes of every cell against the reference, on every instruction set."""

import numpy as np
import pytest
from rnn_samples import CELLS, METHODS, assert_close, assert_same, leaves, sample

import fastconv as fc
from fastconv import reference
from fastconv._core.rnn import DIRECTIONS


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", METHODS)
def test_each_cell_matches_the_reference(cell, dtype, method):
    sample(cell, dtype=dtype).check(method=method)
    sample(cell, layers=2, direction="concat", ragged=True, dtype=dtype).check(method=method)


@pytest.mark.parametrize("cell", CELLS)
def test_random_geometry_matches_the_reference(cell):
    rng = np.random.default_rng(list(cell.encode()))
    for seed in range(12):
        sizes = [int(rng.integers(1, most + 1)) for most in (9, 15, 70, 70, 3)]
        flags = {name: bool(rng.integers(2)) for name in ("ragged", "batch_first")}
        dtype = rng.choice(["float32", "float64"]) if cell != "relu" else "float64"
        call = sample(cell, *sizes, str(rng.choice(DIRECTIONS)), **flags, dtype=dtype, seed=seed)
        call.check(method=str(rng.choice(METHODS)), workers=int(rng.integers(1, 4)))


@pytest.mark.parametrize(
    "call",
    [
        ("lstm+peephole+projection", 3, 2, 40, 420),
        ("gru+attention", 130, 3, 5, 20),
        ("lstm+peephole", 24, 70, 5, 130),
        ("gru_reset_first", 2, 230, 600, 33),
        ("tanh", 2, 13, 1100, 700),
    ],
    ids=["wide", "long", "spans", "many rows", "deep"],
)
@pytest.mark.parametrize(("direction", "ragged"), [("reverse", False), ("concat", True)])
def test_sizes_that_take_several_blocks_match_the_reference(call, direction, ragged):
    sample(*call, direction=direction, ragged=ragged).check()


@pytest.mark.parametrize("method", METHODS)
def test_relu_is_exact_on_small_integers(isa, rng, method):
    call = sample("relu", 3, 7, 21, 35, direction="sum")
    for array in leaves((call.arguments, call.dy, call.dstate)).values():
        array[...] = rng.integers(-1, 2, array.shape)
    assert_same(call.both_passes(method=method), call.both_passes(reference))


@pytest.mark.parametrize("cell", ["tanh", "lstm+projection", "gru+attention"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_sequence_needs_no_batch_axis(cell, batch_first):
    call = sample(cell, batch=1, layers=3, direction="concat")
    call.x, call.dy, call.attention = call.x[:, 0], call.dy[:, 0], tuple(a[:, 0] for a in call.attention)
    for name in ("state", "dstate"):
        value = getattr(call, name)
        setattr(call, name, tuple(a[:, 0] for a in value) if isinstance(value, tuple) else value[:, 0])
    call.options["batch_first"] = batch_first
    for call.lengths in (None, 3, [2]):
        call.check()


@pytest.mark.parametrize("missing", ["bias_ih", "bias_hh", "bias", "weight_peephole_l1"])
@pytest.mark.parametrize("cell", ["lstm+peephole", "gru", "gru_reset_first"])
def test_optional_weights_stand_for_zeros(cell, missing):
    call = sample(cell, layers=2)
    call.weights = {key: value for key, value in call.weights.items() if not key.startswith(missing)}
    call.check()


def test_none_stands_for_zeros_in_states_and_gradients():
    call = sample("lstm", layers=2, direction="concat")
    (h, c), (dh, dc), dy = call.state, call.dstate, call.dy
    for call.state, call.dy, call.dstate in [
        (None, dy, None),
        ((h, None), None, (dh, dc)),
        ((None, c), dy, (None, dc)),
        ([h, c], None, None),
    ]:
        call.check()


def test_a_prefix_selects_keys_and_one_layer_needs_no_number():
    call = sample("gru", direction="concat")
    call.weights = {f"net.{key.replace('_l0', '')}": value for key, value in call.weights.items()}
    call.weights["head.weight"] = "never read"
    call.options["prefix"] = "net."
    call.check()


def test_weights_can_be_an_npz_file(tmp_path):
    call = sample("lstm")
    expected = call.run()
    np.savez(tmp_path / "weights.npz", **call.weights)
    with np.load(tmp_path / "weights.npz") as call.weights:
        assert_same(call.run(), expected)
        assert_same(call.run_layer(call.layer()), expected)


@pytest.mark.parametrize(
    "cell", ["sigmoid", "lstm+peephole+projection", "gru+attention", "gru_reset_first+attention"]
)
def test_gradients_match_finite_differences(rng, cell):
    call = sample(cell, 4, 3, 3, 5, 2, "sum", ragged=True, dtype="float64", seed=1)
    gradients = leaves(call.both_passes()[1])

    def loss():
        pairs = zip(leaves(call.run()).values(), leaves((call.dy, call.dstate)).values(), strict=True)
        return sum(np.nansum(value * weight) for value, weight in pairs)

    for path, array in leaves(call.arguments).items():
        nudge = 1e-6 * rng.standard_normal(array.shape)
        array += nudge
        above = loss()
        array -= 2 * nudge
        below = loss()
        array += nudge
        assert (above - below) / 2 == pytest.approx((gradients[path] * nudge).sum(), abs=1e-12), path


def test_backward_can_be_repeated_after_the_results_change():
    call = sample("lstm+projection", layers=2)
    expected = call.both_passes()[1]
    result, backward = fc.vjp(fc.lstm, *call.arguments)
    for array in leaves(result).values():
        array.fill(np.nan)
    for array in leaves((call.arguments, call.dy, call.dstate)).values():
        array.flags.writeable = False
    first = backward(call.dy, call.dstate)
    sample("lstm+projection", layers=2, seed=1).both_passes()
    assert_same(backward(call.dy, dstate=call.dstate), expected)
    assert_same(first, expected)


def test_backward_runs_under_other_settings_than_forward(isa):
    call = sample("lstm")
    result, backward = fc.vjp(fc.lstm, *call.arguments)
    with fc.config_context(isa=fc.available_isas()[0], workers=1):
        assert_close((result, backward(call.dy, call.dstate)), call.both_passes(reference))


def test_a_function_sees_changed_weights():
    call = sample("gru")
    call.run()
    call.weights["weight_hh_l0"] *= -1
    call.check()
