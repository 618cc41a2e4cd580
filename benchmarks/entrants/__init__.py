"""What each library runs in a race.

A library's module has `VERSION`, and `conv` and `rnn`, which take (case, arrays, setup) and return its
entrants: one for each way of calling it that may be the fastest, or none if it cannot run the case.
Its `model` takes (path, feeds, setup) and does the same for an ONNX file.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

PEERS = {"torch": "pytorch", "onnxruntime": "onnx_runtime", "openvino": "open_vino"}
PASSES = ("forward", "function", "gradients")
LAYOUTS = ("nhwc", "nchw")
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass(frozen=True)
class Setup:
    """What is asked of every entrant."""

    pass_name: str = "forward"
    layout: str = "nhwc"
    dtype: str = "float32"
    method: str = "auto"
    workers: int = 2

    @property
    def gradients(self) -> bool:
        return self.pass_name == "gradients"

    @property
    def peer_orders(self) -> tuple[str, ...]:
        """The memory orders given to a peer that has kernels for both."""
        return ("nchw",) if self.layout == "nchw" else ("nchw", "nhwc")


@dataclass(frozen=True)
class Entrant:
    """A call to time, inside `context`. `read` turns what it returns into the arrays to check."""

    name: str
    call: Callable[[], Any]
    read: Callable[[Any], Sequence[np.ndarray]] = lambda result: [result]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def results(self) -> Sequence[np.ndarray]:
        with self.context():
            return self.read(self.call())


@dataclass
class Peers:
    """The modules of the peers that could be imported, and the reason for each that could not."""

    modules: dict[str, ModuleType] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)


def load_peers(names: Iterable[str], isa: str | None = None) -> Peers:
    """Import the named peers, held to AVX2 if that is `isa` (they read the limit as they load)."""
    if isa == "avx2":
        os.environ.update(AVX2_ONLY)
    # Both runtimes would send usage statistics; OpenVINO stops only if their package is missing.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)
    peers = Peers()
    for name in names:
        try:
            peers.modules[name] = importlib.import_module(f"{__name__}.{PEERS[name]}")
        except ImportError as error:
            peers.missing[name] = str(error)
    return peers
