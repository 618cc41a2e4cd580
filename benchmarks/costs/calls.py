"""The calls that the cost model is fitted to: the suite's cases, in each family whose solvers have costs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import fastconv as fc
from benchmarks.bars.balance import passes
from benchmarks.harness.cases import ConvCase, load_cases, to_channels_last
from fastconv._cli.cases import Terms, read_file, read_line
from fastconv._cli.workloads import Workload, workload_of

#: Makes a call with a ``method``.
Maker = Callable[[str], Workload]


def _workload(function: Callable[..., Any], *args: Any, **options: Any) -> Workload:
    call = partial(function, *args, **options)
    return Workload(call, lambda: call, call)


def _integers(case: ConvCase, method: str) -> Workload:
    arrays, kind = case.arrays(), fc.ConvTranspose if case.transposed else fc.Conv
    x, w = (fc.Quantized.from_float(array) for array in (to_channels_last(arrays.x), arrays.w))
    return _workload(kind(w, **case.options, channels_last=True, method=method), x)


def _pool(pool: Callable[..., Any], case: ConvCase, last: bool, method: str) -> Workload:
    x = to_channels_last(case.arrays().x) if last else case.arrays().x
    return _workload(
        pool, x, case.kernel, stride=case.stride, padding=case.padding, channels_last=last, method=method
    )


def _elementwise(case: ConvCase, method: str) -> Workload:
    return _workload(fc.ops.relu(), case.arrays().x)


def calls_of(list_file: str | None) -> Iterator[tuple[str, Maker]]:
    """Each with a name that starts as ``fastconv bench`` would, or else with its family."""
    problems, suite = read_file(list_file, Terms()) if list_file else [], load_cases()
    for case in suite:
        for _, problem in passes(case):
            problems += read_line(str(problem), Terms())
    for each in problems:
        prefix = f"{each.pass_name} of " * (each.pass_name in ("backward_data", "backward_weights"))
        yield f"{prefix}{each.problem}", partial(workload_of, each)
    for case in suite:
        if isinstance(case, ConvCase):
            yield f"int8 {case.family} {case.name}", partial(_integers, case)
            if case.family == "depthwise":
                yield f"relu {case.name}", partial(_elementwise, case)
                for pool, (last, order) in product((fc.max_pool, fc.avg_pool), enumerate(("nchw", "nhwc"))):
                    yield f"{pool.__name__} {order} {case.name}", partial(_pool, pool, case, bool(last))
