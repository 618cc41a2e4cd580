"""`fastconv.interop.dask` on a cluster of two worker processes, which listens on loopback only."""

import os

import numpy as np
import pytest
from filter_volume import local_cluster

import fastconv as fc
from fastconv import reference

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
psutil = pytest.importorskip("psutil")
lazy = pytest.importorskip("fastconv.interop.dask")

OPTIONS = {"stride": (2, 1), "dilation": (1, 2), "padding": 2, "padding_mode": "reflect", "method": "direct"}


@pytest.fixture(scope="module")
def client():
    with local_cluster(10**9) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def arrays(rng):
    x, w, dy = (
        rng.integers(-4, 5, shape).astype("f") for shape in ((2, 3, 20, 16), (4, 3, 3, 3), (2, 4, 11, 16))
    )
    expected = [
        reference.conv(x, w, **OPTIONS),
        reference.conv_backward_data(dy, w, x.shape, **OPTIONS),
        *reference.conv_backward_weights(x, dy, w.shape, **OPTIONS),
    ]
    return da.from_array(x, (1, 3, 7, 8)), w, da.from_array(dy, (2, 4, 4, 8)), expected


def assert_all_passes(client, x, w, dy, expected):
    results = [
        lazy.conv(x, w, **OPTIONS),
        lazy.conv_backward_data(dy, w, x.shape, **OPTIONS),
        *lazy.conv_backward_weights(x, dy, w.shape, **OPTIONS),
    ]
    for future, wanted in zip(client.compute(results), expected, strict=True):
        np.testing.assert_array_equal(future.result(timeout=90), wanted, strict=True)


def test_named_ops_and_settings_reach_the_workers(client):
    x, w = da.from_array(np.float32([[2e-38, -2, 4, -6]]), 2), np.full((1, 1, 1), 0.5, "f")
    for flushes in (False, True):
        with fc.config_context(flush_denormals=flushes):
            y = lazy.conv(x, w, post="relu")
        found = client.compute(y).result(timeout=90)
        np.testing.assert_allclose(found, [[0 if flushes else 1e-38, 0, 2, 0]], 1e-6)


def test_all_passes_run_on_two_processes(client, arrays):
    assert_all_passes(client, *arrays)
    workers = set(client.run(os.getpid).values())
    assert len(workers - {os.getpid()}) == 2
    sockets = [each for pid in (*workers, os.getpid()) for each in psutil.Process(pid).net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_the_results_survive_the_loss_of_a_worker(client, arrays, tmp_path):
    x, w, dy, expected = arrays
    marker = tmp_path / "lost"

    def fail_once(block, block_id=None):
        """Ends the worker that first meets this chunk, with all that it holds."""
        if block_id == (1, 0, 1, 1) and not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)
        return block

    before = set(client.run(os.getpid).values())
    assert_all_passes(client, x.map_blocks(fail_once, meta=x._meta), w, dy, expected)
    client.wait_for_workers(2, timeout=60)
    assert before - set(client.run(os.getpid).values()) == {int(marker.read_text())}
