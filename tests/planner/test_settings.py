"""The settings: whom they belong to, and how far `method` reaches."""

import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastconv as fc
from fastconv._planner.tuning import database
from fastconv._planner.tuning.location import database_path


def test_a_context_nests_ends_on_an_error_and_keeps_to_its_thread():
    before, seen = fc.get_config(), []
    with fc.config_context(workers=1):
        with pytest.raises(ZeroDivisionError), fc.config_context(flush_denormals=True):
            seen.append(fc.get_config()) or 1 / 0
        thread = threading.Thread(target=lambda: seen.append(fc.get_config()))
        thread.start()
        thread.join()
        assert fc.get_config() == {**before, "workers": 1}
    assert seen == [{**before, "workers": 1, "flush_denormals": True}, before]
    assert fc.get_config() == before


def test_set_config_reaches_every_thread():
    seen = []
    fc.set_config(workspace_limit=123)
    try:
        thread = threading.Thread(target=lambda: seen.append(fc.get_config()["workspace_limit"]))
        thread.start()
        thread.join()
    finally:
        fc.set_config(workspace_limit=None)
    assert seen == [123]


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ({"threads": 2}, TypeError, "unknown setting 'threads'; the settings are workers"),
        ({"isa": "avx1024"}, ValueError, "isa must be one of"),
        ({"workers": 0}, ValueError, "workers must be from 1"),
        ({"workspace_limit": -1}, ValueError, "workspace_limit must be at least 0"),
        ({"workspace_limit": 1.5}, TypeError, "workspace_limit must be an integer"),
        ({"method": "fft"}, ValueError, "method must be one of"),
        ({"tune": "yes"}, TypeError, "tune must be True or False"),
        ({"float32_math": "float16"}, ValueError, "float32_math must be one of"),
    ],
)
def test_a_bad_setting_changes_none(setting, error, message):
    before = fc.get_config()
    with pytest.raises(error, match=message):
        fc.set_config(flush_denormals=True, **setting)
    assert fc.get_config() == before


def test_overlapping_tasks_keep_their_own_settings_and_leave_none():
    async def job(workers, pauses):
        with fc.config_context(workers=workers):
            for _ in range(pauses):
                await asyncio.sleep(0)
            return fc.get_config()["workers"], (await asyncio.to_thread(fc.get_config))["workers"]

    async def both():
        return await asyncio.gather(job(3, 1), job(5, 3)), fc.get_config()

    before = fc.get_config()
    assert asyncio.run(both()) == ([(3, 3), (5, 5)], before)
    assert fc.get_config() == before


def test_set_config_lasts_as_long_as_the_context_around_it():
    before = fc.get_config()
    with fc.config_context(workers=3):
        with fc.config_context():
            fc.set_config(workers=5)
            assert fc.get_config()["workers"] == 5
        assert fc.get_config()["workers"] == 3
    assert fc.get_config() == before


def test_set_config_in_a_task_outlasts_it():
    async def job():
        fc.set_config(workspace_limit=123)

    asyncio.run(job())
    seen = fc.get_config()["workspace_limit"]
    fc.set_config(workspace_limit=None)
    assert seen == 123


X, DY = np.random.default_rng(0).standard_normal((2, 2, 64, 28, 28), "f")
W = np.random.default_rng(1).standard_normal((64, 64, 3, 3), "f")


def layer_call(layer):
    return lambda: layer(X)


#: Each gives a call that runs on Winograd unless it is told not to.
CALLS = {
    "conv": lambda **o: lambda: fc.conv(X, W, padding=1, **o),
    "conv_transpose": lambda **o: lambda: fc.conv_transpose(X, W, padding=1, **o),
    "data": lambda **o: lambda: fc.conv_backward_data(DY, W, X.shape, padding=1, **o),
    "weights": lambda **o: lambda: fc.conv_backward_weights(X, DY, W.shape, padding=1, **o)[0],
    "Conv": lambda **o: layer_call(fc.Conv(W, padding=1, **o)),
    "ConvTranspose": lambda **o: layer_call(fc.ConvTranspose(W, padding=1, **o)),
    "Chain": lambda **o: layer_call(fc.Chain([fc.Conv(W, padding=1, **o)] * 2)),
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_the_method_setting_reaches_a_call_that_is_already_planned(make):
    call, direct = make(), make(method="direct")()
    transformed = call()
    assert not np.array_equal(transformed, direct)
    with fc.config_context(method="direct"):
        assert_array_equal(call(), direct)
    assert_array_equal(call(), transformed)


def test_gradients_keep_the_method_of_their_forward_pass():
    with fc.config_context(method="direct"):
        _, backward = fc.vjp(fc.conv, X, W, padding=1)
    assert_array_equal(backward(DY)[0], CALLS["data"](method="direct")())


def test_pytorchs_gradients_keep_the_method_of_their_forward_pass():
    torch = pytest.importorskip("torch")
    from fastconv.interop.torch import accelerate

    module, x = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.tensor(X, requires_grad=True)
    module.weight.data = torch.tensor(W)
    with fc.config_context(method="direct"):
        y = accelerate(module)(x)
    y.backward(torch.tensor(DY))
    for result, name in ((y.detach(), "conv"), (x.grad, "data"), (module.weight.grad, "weights")):
        assert_array_equal(result, CALLS[name](method="direct")())


def test_explain_and_tune_follow_the_method_setting_and_a_named_solver_overrides_it(cache_folder):
    with fc.config_context(method="direct"):
        assert fc.explain(fc.conv, X, W).method == fc.explain(fc.conv, X, W, method="direct").method
        assert fc.explain(fc.conv, X, W, method="winograd_2").method == "winograd_2"
        plan = fc.tune(fc.conv, X, W, budget=0.05)
    assert plan.tuned
    assert "winograd" not in plan.method
    assert [record.scope.method for record in database.read(database_path(), 1)] == ["direct"]
    assert "winograd" in fc.explain(fc.conv, X, W).method
