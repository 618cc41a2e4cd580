"""``fastconv bench model.onnx``."""

import argparse
import json
import re
import time
from collections.abc import Sequence
from math import inf, isfinite, prod
from typing import Any

import numpy as np

import fastconv as fc
from fastconv import reference
from fastconv._cli.bench import best_seconds, measured_on
from fastconv._cli.output import duration, print_json
from fastconv._core.dtypes import Array

MOST_INPUT_BYTES = 1 << 28
#: Of an output's largest element. Rounding adds up over the layers; and 16-bit models round after each.
TOLERANCE, TOLERANCE_16_BITS = 1e-3, 3e-2
#: The options that describe a problem, with their defaults.
_UNUSED = {"pass_name": "forward", "dtype": "float32", "layout": "nhwc", "plain": False, "file": []}


def is_meant(args: argparse.Namespace) -> bool:
    return bool(args.input or args.profile) or any(name.lower().endswith(".onnx") for name in args.problems)


def _texts(options: Sequence[str], inputs: Sequence[Any]) -> dict[str, str]:
    """What ``--input`` says of each input. A model's only input need not be named."""
    names, texts = [info.name for info in inputs], {}
    for option in options:
        name, _, text = option.rpartition("=")
        name = name or (names[0] if len(names) == 1 else "")
        if name not in names:
            raise ValueError(
                f"--input {option} must begin with an input's name and =; the inputs are {names}"
            )
        if name in texts:
            raise ValueError(f"--input gives {name!r} twice")
        texts[name] = text
    return texts


def _random(info: Any, shape: Sequence[int], dtype: Any) -> Array:
    """Integers are ones, which serve as indices and as lengths."""
    if prod(shape) * dtype.itemsize > MOST_INPUT_BYTES:
        raise ValueError(f"input {info.name!r} is too large: the limit is {MOST_INPUT_BYTES >> 20} MiB")
    if dtype.kind in "iub":
        return np.ones(shape, dtype)
    return np.asarray(np.random.default_rng([*info.name.encode()]).standard_normal(shape, np.float32), dtype)


def _array(info: Any, text: str | None) -> Array:
    from onnx import TensorProto, helper

    element = re.fullmatch(r"tensor\((?!string)(\w+)\)", info.type)
    if not element:
        raise ValueError(f"input {info.name!r} is a {info.type}, and only tensors of numbers can be made up")
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element[1].upper()))
    if text is None:
        sizes = [size if isinstance(size, int) and size >= 0 else None for size in info.shape]
        if None in sizes[1:]:
            pattern = "x".join("?" if size is None else str(size) for size in sizes)
            raise ValueError(
                f"the model leaves sizes of {info.name!r} open; fill in --input {info.name}={pattern}"
            )
        return _random(info, [1 if size is None else size for size in sizes], dtype)
    if re.fullmatch(r"\d+(x\d+)*", text.lower()) and (info.shape or "x" in text.lower()):
        return _random(info, [int(size) for size in text.lower().split("x")], dtype)
    try:
        if text.lower().endswith(".npy"):
            return np.asarray(np.load(text), order="C")
        values = np.array(json.loads(text))
        if not np.can_cast(values.dtype, np.float32 if dtype.kind not in "iub" else np.int64, "same_kind"):
            raise ValueError(f"it does not hold values of {dtype}")
        return np.array(values.tolist(), dtype)
    except (ValueError, OverflowError, EOFError) as error:
        raise ValueError(
            f"--input {info.name}={text} must be a shape such as 1x3x224x224, "
            f"values such as [0,1,0], or a .npy file ({error})"
        ) from None


def _error(result: Array, truth: Array) -> float:
    """The largest difference over the largest element. NaNs and infinities must be the same ones."""
    if (result.shape, result.dtype) != (truth.shape, truth.dtype):
        return inf
    result, truth = result.astype(np.float64), truth.astype(np.float64)
    finite = np.isfinite(truth)
    if not np.array_equal(result[~finite], truth[~finite], equal_nan=True) or np.isnan(result[finite]).any():
        return inf
    difference = np.abs(result[finite] - truth[finite]).max(initial=0)
    return float(difference / (np.abs(truth[finite]).max(initial=0) or 1))


def _check(path: str, feeds: dict[str, Array], results: Sequence[Array]) -> tuple[dict[str, Any], str]:
    import onnx

    model = onnx.load(path, "protobuf")
    try:
        expected = reference.run_onnx(model, feeds)
    except NotImplementedError as lack:
        return {}, f"skipped: {lack}"
    error = max((_error(*pair) for pair in zip(results, expected, strict=True)), default=0.0)
    narrow = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    is_narrow = any(tensor.data_type in narrow for tensor in model.graph.initializer)
    is_narrow |= any("float16" in array.dtype.name for array in (*feeds.values(), *expected))
    correct = error <= (TOLERANCE_16_BITS if is_narrow else TOLERANCE)
    figures = {"correct": correct, "error": error if isfinite(error) else None}
    return figures, f"{'ok' if correct else 'WRONG'} ({error:.0e})"


def _described(names: Sequence[str], arrays: Sequence[Any]) -> dict[str, str]:
    return {
        name: f"{'x'.join(map(str, array.shape)) or 'scalar'} {array.dtype}"
        if isinstance(array, np.ndarray)
        else "not a tensor"
        for name, array in zip(names, arrays, strict=True)
    }


def bench(args: argparse.Namespace) -> int:
    if len(args.problems) != 1 or any(getattr(args, name) != default for name, default in _UNUSED.items()):
        raise ValueError("give one ONNX model, with no other problem, --pass, --dtype, --layout or --plain")
    try:
        from fastconv.interop.onnx import InferenceSession
    except ImportError as error:
        raise ValueError(error) from None
    (path,), clock = args.problems, time.perf_counter
    with fc.config_context(method=args.method):
        start, session, loaded = clock(), InferenceSession(path), clock()
        texts = _texts(args.input, session.get_inputs())
        feeds = {info.name: _array(info, texts.get(info.name)) for info in session.get_inputs()}
        try:
            called, results, first = clock(), session.run(None, feeds), clock()
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise ValueError(f"{path} cannot run on these inputs: {str(error) or 'out of memory'}") from None
        seconds = best_seconds(lambda: session.run(None, feeds), args.time)
        plan = fc.Network.from_onnx(path).profile(**feeds) if args.profile else None
    checked, verdict = _check(path, feeds, results) if args.check else ({}, "skipped")
    site, heading = measured_on()
    ends = {
        "inputs": _described([*feeds], [*feeds.values()]),
        "outputs": _described([info.name for info in session.get_outputs()], results),
    }
    times = {"load_seconds": loaded - start, "first_seconds": first - called, "seconds": seconds}
    if args.json:
        steps = {"steps": [step._asdict() for step in plan.steps]} if plan else {}
        result = {"name": path, **ends, **times, "correct": None, "error": None, **checked, **steps}
        print_json({**site, "results": [result]})
    else:
        print(heading)
        if plan:
            print(plan)
        rows = [("model", path)]
        rows += [(end[:-1], f"{name}: {text}") for end, own in ends.items() for name, text in own.items()]
        rows += zip(("load", "first run", "time"), map(duration, times.values()), strict=True)
        print(*(f"{title:<11}{text}" for title, text in (*rows, ("check", verdict))), sep="\n")
    return int(checked.get("correct") is False)
