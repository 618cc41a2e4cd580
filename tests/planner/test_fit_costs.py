"""The script that fits the cost table."""

import ast
import json
from functools import partial
from pathlib import Path

import pytest

from benchmarks.costs import fit as fit_costs
from fastconv._cli.cases import Terms, read_line
from fastconv._cli.workloads import workload_of
from fastconv._heuristics import costs

#: LOADS_PER_CYCLE is read inside a cached function.
CHANGES = {"PLANAR_FACTOR": 1.6, "PACK_START_CYCLES": 0.5, "DENSE_STAGE_CYCLES": 2.0, "LOADS_PER_CYCLE": 0.7}


def synthetic_samples(rng, truth):
    """Of the two dense solvers, on a clock of 3 GHz."""
    samples = []
    for _ in range(60):
        inputs, outputs, size, kernel = (rng.choice(c) for c in ((1, 3, 40), (2, 16, 70), (3, 8, 30), (1, 3)))
        line = f"{rng.choice(['nhwc', 'nchw'])} {rng.choice(['plain', 'prepared'])} "
        line += f"mb1ic{inputs}ih{size}oc{outputs}kh{kernel}ph{kernel // 2}"
        make = partial(workload_of, *read_line(line, Terms()))
        for method in ("dense_channels", "dense_pixels"):
            samples.append(fit_costs.Sample(line, method, fit_costs.cost_of(make(method).plan()), 0))
    cycles = fit_costs.costs_under(truth, samples)
    return [sample._replace(time=own / 3e9) for sample, own in zip(samples, cycles, strict=True)]


def test_it_recovers_the_constants_that_made_the_timings(rng):
    present = fit_costs.table()
    truth = {name: present[name] * ratio for name, ratio in CHANGES.items()}
    samples = fit_costs.in_cycles(synthetic_samples(rng, truth), 3)
    fitted = fit_costs.fit(samples, 0.001)
    assert {name: fitted[name] for name in truth} == pytest.approx(truth, rel=0.1)
    assert (
        abs(fit_costs.residuals(fitted, samples)).max() < 0.01 < abs(fit_costs.residuals({}, samples)).max()
    )
    assert fit_costs.regrets(fitted, samples).max() < 1.01 < fit_costs.regrets({}, samples).max()
    assert "FFT_AXIS_CYCLES" not in fitted
    assert fit_costs.table() == present


def test_saved_timings_give_the_same_fit(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fit_costs, "QUICK", fit_costs.Effort(1, 0.001))
    (tmp_path / "mine.txt").write_text("mb1ic5ih11oc7kh3ph1")
    options, file = ["--list", str(tmp_path / "mine.txt"), "-k", "ic5oc7"], tmp_path / "timings.json"
    assert fit_costs.main([*options, "--quick", "--save", str(file)]) == 0
    measured = capsys.readouterr().out
    assert "SUM_CYCLES" in measured
    assert "forward dense_pixels" in measured
    monkeypatch.delattr(fit_costs, "measure")
    assert fit_costs.main([*options, "--load", str(file)]) == 0
    assert capsys.readouterr().out == measured
    file.write_text(json.dumps({**json.loads(file.read_text()), "machine": "another"}))
    with pytest.raises(SystemExit):
        fit_costs.main([*options, "--load", str(file)])
    assert "no timings of this machine" in capsys.readouterr().err


def test_no_constant_is_defined_twice():
    nodes = ast.walk(ast.parse(Path(costs.__file__).read_text()))
    names = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    assert len(names) == len(set(names))
