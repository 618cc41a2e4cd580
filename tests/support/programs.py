"""One call of each family that has work for several threads, for tests of processes and limits."""

import numpy as np
from rnn import rnn_samples

import fastconv as fc
from support.convolutions import PASSES, case


def flattened(result):
    return [array for array in rnn_samples.leaves(result).values() if array is not None]


def threaded_calls():
    """By name, functions that take ``workers`` and return a list of arrays."""
    rng = np.random.default_rng(0)
    calls = {
        name: case(name, (32, 32), (40, 40), (3, 3), batch=2)
        .changed(lambda array: rng.standard_normal(array.shape, np.float32))
        .run
        for name in PASSES
    }
    x = calls["conv"](workers=1)
    calls["max_pool"] = lambda **options: fc.max_pool(x, 3, stride=1, **options)
    calls["lstm"] = rnn_samples.sample("lstm", 12, 1, 64, 384).both_passes
    calls["gru"] = rnn_samples.sample("gru", 6, 16, 32, 96, direction="concat", ragged=True).both_passes
    return {name: lambda call=call, **options: flattened(call(**options)) for name, call in calls.items()}


def all_bytes(calls, **options):
    return b"".join(array.tobytes() for call in calls.values() for array in call(**options))
