"""The bars of whole PyTorch models."""

from __future__ import annotations

import copy
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bars.figures import Conditions, Figure
from benchmarks.entrants import Entrant
from benchmarks.harness.checks import WrongResultError, check_close
from benchmarks.harness.timing import best_times

INFERRED = ("resnet18", "mobilenet-v2", "unet", "crnn")
TRAINED = ("resnet18", "mobilenet-v2", "unet", "tagger")
FORMATS = {"NCHW": "contiguous_format", "channels-last": "channels_last"}
#: Times PyTorch's own float32 error. A relu whose input rounds to the other side changes a gradient a lot.
MOST_GRADIENT_ERROR = 10


def _built(name: str, is_training: bool, order: str, conditions: Conditions) -> tuple[Any, Any]:
    conditions.peers  # noqa: B018  (they read the instruction set as they load)
    import torch

    from benchmarks.models.modules import RECIPES

    torch.set_num_threads(conditions.setup.workers)
    return RECIPES[name].build(is_training, getattr(torch, FORMATS[order]))


def _orders(name: str) -> Sequence[str]:
    return ("NCHW",) if name == "tagger" else tuple(FORMATS)


def _inference(model: Any, x: Any) -> Callable[[], np.ndarray]:
    import torch

    return torch.no_grad()(lambda: model(x).numpy())


def _training(model: Any, x: Any) -> Callable[[], list[Any]]:
    """A step of SGD on the cross entropy. It returns the gradients."""
    import torch

    optimizer, labels = torch.optim.SGD(model.parameters(), lr=1e-4), []

    def step() -> list[Any]:
        optimizer.zero_grad()
        y = model(x)
        y = y.flatten(0, 1) if y.ndim == 3 else y
        if not labels:
            seeded = torch.Generator().manual_seed(0)
            labels.append(torch.randint(y.shape[1], (len(y), *y.shape[2:]), generator=seeded))
        torch.nn.functional.cross_entropy(y, labels[0]).backward()
        optimizer.step()
        return [parameter.grad for parameter in optimizer.param_groups[0]["params"]]

    return step


def _training_steps(model: Any, x: Any, speed_up: Callable[[Any], Any]) -> list[Callable[[], Any]]:
    """Those of the plain model and of a fast copy, whose first gradients are checked against float64."""
    import torch

    wide = _training(copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x)
    steps, gradients = [_training(model, x), _training(speed_up(copy.deepcopy(model)), x)], []
    for step in (*steps, wide):
        torch.manual_seed(0)  # for dropout
        gradients.append(torch.cat([gradient.double().flatten() for gradient in step()]))
    theirs, own = (float((found - gradients[2]).norm() / gradients[2].norm()) for found in gradients[:2])
    if not own <= max(MOST_GRADIENT_ERROR * theirs, 1e-5):
        raise WrongResultError(
            f"the gradients are off by {own:.3g} of their norm, and PyTorch's by {theirs:.3g}"
        )
    return steps


def _compiled(model: Any) -> Any:
    import torch

    torch.compiler.reset()  # models of one class would share Dynamo's few entries
    return torch.compile(model, backend="fastconv")


def _inductor(model: Any, x: Any) -> list[Entrant]:
    """In its fastest form: channels-last, with frozen weights, whose changes it then misses."""
    import torch
    from torch._inductor import config

    model, x = (own.to(memory_format=torch.channels_last) for own in (copy.deepcopy(model), x))
    with config.patch(freezing=True):
        (call := _inference(torch.compile(model), x))()
    return [Entrant("inductor", call)]


def _rivals(model: Any, x: Any, conditions: Conditions) -> list[Entrant]:
    """Of those peers that were asked for; Inductor is PyTorch's."""
    import torch

    rivals = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path := Path(folder) / "model.onnx", input_names=["x"], dynamo=False)
        for name, peer in conditions.peers.modules.items():
            rivals += (
                _inductor(model, x)
                if name == "torch"
                else peer.model(path, {"x": x.numpy()}, conditions.setup)
            )
    return rivals


def _mean(label: str, ratios: Sequence[float], at_least: float) -> Iterator[Figure]:
    if ratios:
        yield Figure(
            f"geometric mean over {label}", statistics.geometric_mean(ratios), "x", at_least=at_least
        )


def torch_compile(conditions: Conditions) -> Iterator[Figure]:
    """Inference through the back end, against eager PyTorch, ONNX Runtime, OpenVINO and Inductor."""
    over_eager, over_peers = [], []
    for name in INFERRED:
        (model, x), last = (_built(name, False, order, conditions) for order in FORMATS)
        ours, eager = (
            Entrant("fastconv", _inference(_compiled(model), x)),
            Entrant("eager", _inference(model, x)),
        )
        entrants = [
            ours,
            eager,
            Entrant("eager, channels-last", _inference(*last)),
            *_rivals(model, x, conditions),
        ]
        for entrant in entrants:
            check_close(entrant.results(), eager.results(), "float32")
        own, plain, _, *others = times = best_times(entrants, conditions.effort)
        for entrant, seconds in zip(entrants, times, strict=True):
            yield Figure(f"{name}, {entrant.name}", 1e3 * seconds, "ms")
        over_eager.append(plain / own)
        if others:
            over_peers.append(min(others) / own)
            yield Figure(f"{name}, over the fastest peer", over_peers[-1], "x", at_least=0.85)
    yield from _mean("eager", over_eager, 2)
    yield from _mean("the fastest peer", over_peers, 1.15)


def torch_compile_training(conditions: Conditions) -> Iterator[Figure]:
    """A training step through the back end, against eager PyTorch."""
    ratios = []
    for name in TRAINED:
        steps = _training_steps(*_built(name, True, "NCHW", conditions), _compiled)
        plain, own = conditions.times(*steps)
        ratios.append(plain / own)
        yield Figure(f"{name}, fastconv", 1e3 * own, "ms")
        yield Figure(f"{name}, over eager", ratios[-1], "x", at_least=1.4)
    yield from _mean("eager", ratios, 2)


def torch_accelerate(conditions: Conditions) -> Iterator[Figure]:
    """`accelerate` against plain PyTorch, in inference and in training, in both memory formats."""
    for is_training, name in (*product([False], INFERRED), *product([True], TRAINED)):
        for order in _orders(name):
            model, x = _built(name, is_training, order, conditions)
            from fastconv.interop.torch import accelerate

            if is_training:
                plain, fast = _training_steps(model, x, accelerate)
            else:
                plain, fast = map(partial(_inference, x=x), (model, accelerate(copy.deepcopy(model))))
                check_close([fast()], [plain()], "float32")
            theirs, own = conditions.times(plain, fast)
            label = f"{name}, {'training' if is_training else 'inference'}, {order}"
            yield Figure(label, theirs / own, "x", at_least=1)


TORCH_BARS = {
    bar.__name__.replace("_", "-"): bar for bar in (torch_compile, torch_compile_training, torch_accelerate)
}
