"""``fastconv tune`` and ``fastconv cache``."""

import argparse
from collections.abc import Sequence
from typing import Any

from fastconv._api.explain import node_of
from fastconv._cli.bench import plan_fields, run_cases
from fastconv._cli.cases import Case
from fastconv._cli.output import Report, duration, print_json
from fastconv._cli.workloads import Workload
from fastconv._core.machine import cpu_name
from fastconv._core.version import VERSION
from fastconv._planner.tuning import database
from fastconv._planner.tuning.location import database_path
from fastconv._planner.tuning.records import RECORDS
from fastconv._planner.tuning.schema import Record
from fastconv._planner.tuning.tuner import tune_node

_PATIENCE_SECONDS = 5.0


def tune(cases: Sequence[Case], args: argparse.Namespace) -> int:
    def measure(case: Case, workload: Workload) -> tuple[dict[str, Any], Sequence[str]]:
        workload.plan()
        call = workload.described
        node = node_of("tune", call.func, *call.args, **call.keywords)
        outcome = tune_node(node, args.budget, args.exhaustive)
        if outcome is None:
            raise ValueError("it is empty, or too large to search: see docs/tuning.md")
        default, gain = outcome.default.solver.name, outcome.default_seconds / outcome.seconds
        figures = {
            "seconds": outcome.seconds,
            "default_method": default,
            "default_seconds": outcome.default_seconds,
            "tried": len(outcome.screened) + len(outcome.rejected),
            "rejected": len(outcome.rejected),
            "complete": outcome.complete,
        }
        winner = outcome.winner
        choice = (
            "the default" if winner == outcome.default else f"{winner.solver.name} {tuple(winner.config)}"
        )
        tried = f"{figures['tried']}{'' if outcome.complete else ' (out of time)'}"
        cells = (
            default,
            duration(outcome.default_seconds),
            duration(outcome.seconds),
            f"{gain:.2f}",
            choice,
            tried,
        )
        return plan_fields(workload.plan()) | figures, cells

    columns = {"default": "<18", "time": ">9", "tuned": ">9", "gain": ">5", "winner": "<34", "tried": ""}
    return run_cases(list(dict.fromkeys(cases)), args, columns, measure)


def _fields(record: Record) -> dict[str, Any]:
    scope = record.scope
    site = {"device": scope.device, "isa": scope.isa, "kernels": scope.kernels, "method": scope.method}
    own = {name: value for name, value in record._asdict().items() if name != "scope"}
    return {**own, **site, "workspace_limit": None if scope.limit < 0 else scope.limit}


def _remarks(record: Record) -> str:
    scope = record.scope
    remarks = [f"method={scope.method}"] * (scope.method != "auto")
    remarks += [f"workspace_limit={scope.limit}"] * (scope.limit >= 0)
    remarks += [f"for {scope.device}"] * (scope.device != cpu_name())
    remarks += [f"for fastconv {scope.kernels}"] * (scope.kernels != VERSION)
    return ", ".join(remarks)


def cache(args: argparse.Namespace) -> int:
    path = database_path()
    if args.action == "clear":
        RECORDS.clear()
        if args.json:
            print_json({"path": path, "records": []})
        else:
            print(f"cleared {path}")
        return 0
    records = database.read(path, _PATIENCE_SECONDS)
    if args.json:
        print_json({"path": path, "records": [_fields(record) for record in records]})
        return 0
    width = max((len(record.problem) for record in records), default=0)
    columns = {"problem": f"<{width}", "isa": "<8", "solver": "<18", "time": ">9", "gain": ">5", "config": ""}
    report = Report(columns, silent=False)
    report.say(f"{len(records)} record{'s' * (len(records) != 1)} in {path}")
    if records:
        report.header()
    for record in records:
        gain = f"{record.default_seconds / record.seconds:.2f}"
        config = f"{record.config}  {_remarks(record)}"
        report.row(record.problem, record.scope.isa, record.solver, duration(record.seconds), gain, config)
    return 0
