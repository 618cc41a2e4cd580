"""Every one of ONNX's node tests gives its stated result through a session, or is refused at load."""

import re
import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

from fastconv._onnx.operators import OPERATORS  # noqa: E402
from fastconv.interop.onnx import OPS, InferenceSession  # noqa: E402

UNFAIR = (
    "bernoulli",  # they state one draw
    "small_log_probability.*expanded|causal_fp16_expanded",  # beyond the precision of the spelled-out form
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True",  # ONNX Runtime counts no cells past the pads
)
RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}
CONTAINERS = {"SequenceConstruct", "SequenceErase", "SequenceAt", "ConcatFromSequence", "Optional"}
#: Other tests hold these.
WITHOUT_CASES = {"Handover", *RANDOM, *CONTAINERS}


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
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case.name
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(found, expected, case.name)
        else:
            rtol = max(case.rtol, 2**-6 if expected.dtype.name == "bfloat16" else 0)  # as in ONNX's runner
            np.testing.assert_allclose(
                found.astype(float), expected.astype(float), rtol, case.atol, err_msg=case.name
            )


def assert_passes(runner, case):
    names = [info.name for info in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = runner.run(None, dict(zip(names, map(as_array, inputs), strict=True)))
        for pair in zip(results, outputs, strict=True):
            assert_same(*pair, case)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases() if not any(re.search(p, case.name) for p in UNFAIR)]


def test_each_node_test_is_right_or_refused(cases):
    right = set()
    for case in cases:
        operators = {node.op_type for node in case.model.graph.node}
        try:
            session = InferenceSession(case.model)
        except ValueError as error:
            refusal = str(error)
        else:
            assert_passes(session, case)
            right |= operators
            continue
        assert re.search("cannot be run|it has opset", refusal), case.name
        assert not operators <= OPERATORS.keys() or re.search("opset [1-6],|'mean'", refusal), case.name
    assert set(filter(onnx.defs.has, OPERATORS)) - right <= WITHOUT_CASES


@pytest.mark.parametrize("operator", OPS, ids=lambda operator: operator.__name__)
def test_the_evaluators_operators_pass_theirs(cases, operator):
    own = [case for case in cases if [node.op_type for node in case.model.graph.node] == [operator.__name__]]
    assert own
    for case in own:
        evaluator = ReferenceEvaluator(case.model, new_ops=OPS)
        assert type(evaluator.rt_nodes_[0]) is operator
        assert_passes(evaluator, case)
