"""Every one of ONNX's node tests gives its stated result through a session, or is refused at load."""

import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

from fastconv.interop.onnx import OPS, InferenceSession  # noqa: E402
from fastconv.interop.onnx._operators import OPERATORS  # noqa: E402


def as_array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def assert_same(found, expected, case):
    expected = as_array(expected)
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, case)
    elif (expected := np.asarray(expected)).dtype.kind in "OUS":
        assert found.tolist() == expected.tolist()
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(found, expected)
        else:
            rtol = max(case.rtol, 2**-6 if expected.dtype.name == "bfloat16" else 0)  # as in ONNX's runner
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)


def assert_passes(runner, case):
    names = [info.name for info in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = runner.run(None, dict(zip(names, map(as_array, inputs), strict=True)))
        for pair in zip(results, outputs, strict=True):
            assert_same(*pair, case)


def outcome(case):
    try:
        session = InferenceSession(case.model)
    except ValueError as error:
        return "refused", str(error)
    try:
        assert_passes(session, case)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "right", ""


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def test_each_node_test_is_right_or_refused(cases):
    outcomes = {case.name: outcome(case) for case in cases}
    for name, (kind, why) in outcomes.items():
        if kind != "right":
            print("@@", name, kind, why)
    held = {
        node.op_type for case in cases if outcomes[case.name][0] == "right" for node in case.model.graph.node
    }
    print("@@", len(cases), OPERATORS.keys() - held)
    assert 0


@pytest.mark.parametrize("operator", OPS, ids=lambda operator: operator.__name__)
def test_the_evaluators_operators_pass_theirs(cases, operator):
    own = [case for case in cases if [node.op_type for node in case.model.graph.node] == [operator.__name__]]
    assert own
    for case in own:
        evaluator = ReferenceEvaluator(case.model, new_ops=OPS)
        assert type(evaluator.rt_nodes_[0]) is operator
        assert_passes(evaluator, case)
