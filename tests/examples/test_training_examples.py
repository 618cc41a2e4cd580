import re

import numpy as np
import pytest
import train_digits
import train_speakers
from _training import cross_entropy

pytestmark = pytest.mark.examples


def held_out_score(output):
    right, total = re.search(r"held-out accuracy .* \((\d+) of (\d+)\)", output).groups()
    return int(right) / int(total), int(total)


def test_digits_reach_98_per_cent(capsys):
    pytest.importorskip("sklearn")
    train_digits.main([])
    output = capsys.readouterr().out
    accuracy, total = held_out_score(output)
    assert "epoch 12/12" in output
    assert total == 449
    assert accuracy >= 0.98


def test_speakers_reach_95_per_cent(capsys):
    train_speakers.main([])
    accuracy, total = held_out_score(capsys.readouterr().out)
    assert total == 370
    assert accuracy >= 0.95


def test_utterances_keep_their_own_lengths():
    x, lengths, labels = train_speakers.load_utterances("TEST")
    assert (x.shape, lengths.min(), set(labels)) == ((370, 29, 12), 7, set(range(9)))
    assert (np.isfinite(x).sum(axis=1) == lengths[:, None]).all()


@pytest.mark.parametrize(
    ("example", "shape", "others"),
    [(train_digits, (3, 8, 8, 1), []), (train_speakers, (3, 4, 12), [np.array([2, 4, 1])])],
    ids=["digits", "speakers"],
)
def test_gradients_match_finite_differences(example, shape, others):
    rng = np.random.default_rng(0)
    parameters = {name: rng.normal(array, 0.01) for name, array in example.initial_parameters(rng).items()}
    x, labels = rng.normal(size=shape), np.array([0, 5, 2])

    def loss(changes):
        return cross_entropy(example.forward(parameters | changes, x, *others)[0], labels)[0]

    logits, backward = example.forward(parameters, x, *others)
    gradients = backward(cross_entropy(logits, labels)[1])
    for name, array in parameters.items():
        nudge = rng.normal(size=array.shape)
        slope = (loss({name: array + 1e-7 * nudge}) - loss({name: array - 1e-7 * nudge})) / 2e-7
        assert np.vdot(gradients[name], nudge) == pytest.approx(slope, rel=1e-5, abs=1e-7), name
