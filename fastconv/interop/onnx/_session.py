"""ONNX Runtime's interface."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from fastconv._onnx.model import Model
from fastconv._onnx.nodes import Declared

_CPU = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """ONNX Runtime's names. Every level runs the same program."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """ONNX Runtime's names. Steps run one after another in both modes."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """As ONNX Runtime's, which a session also takes. Only the first attribute has an effect.

    Attributes
    ----------
    intra_op_num_threads : int
        The threads of each run. With 0 they follow fastconv's settings.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = -1
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keep an entry. None has an effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """An entry that was added."""
        return self._entries[key]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the model declares it. A size is an int, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """The CPU's."""
    return [_CPU]


def get_device() -> str:
    """Always ``"CPU"``."""
    return "CPU"


def _described(infos: Sequence[Declared]) -> list[NodeArg]:
    return [NodeArg(info.name, info.type, list(info.shape or ())) for info in infos]


class InferenceSession:
    """Runs an ONNX model, in place of ``onnxruntime.InferenceSession``. Many threads may share one.

    Parameters
    ----------
    path_or_bytes : str, os.PathLike, bytes or onnx.ModelProto
        The model. One with external data must be given by its path.
    sess_options : SessionOptions, optional
        This module's or ONNX Runtime's. Its ``intra_op_num_threads`` is obeyed.
    providers : sequence, optional
        Names, or pairs of a name and options. ``"CPUExecutionProvider"`` must be among them.
    provider_options, **kwargs
        Accepted, and of no effect.

    Raises
    ------
    ValueError
        If the file is no valid model, or has operators that cannot be run. The message names them all.

    Examples
    --------
    >>> import numpy as np, onnx.parser
    >>> from fastconv.interop.onnx import InferenceSession
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) {y = Relu(x)}'
    >>> session = InferenceSession(onnx.parser.parse_model(text))
    >>> session.run(None, {"x": np.float32([-1, 2])})
    [array([0., 2.], dtype=float32)]
    """

    __module__ = "fastconv.interop.onnx"

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.set_providers(providers)
        self._options = SessionOptions() if sess_options is None else sess_options
        self._model = Model(path_or_bytes, self._options.intra_op_num_threads or None)
        self._places = {info.name: i for i, info in enumerate(self._model.outputs)}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the outputs.

        Parameters
        ----------
        output_names : sequence of str or None
            The outputs to return. None or an empty sequence stands for all.
        input_feed : mapping
            An array for each input's name, and for any overridable initializer's.
        run_options
            Accepted, and of no effect.

        Returns
        -------
        list
            New C-contiguous arrays. A sequence is a list of them, and an empty optional is None.
        """
        if not output_names:
            return self._model(input_feed)
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names; pass [{output_names!r}]")
        for name in output_names:
            if name not in self._places:
                raise ValueError(f"the model has no output {name!r}; its outputs are {[*self._places]}")
        outputs = self._model(input_feed)
        chosen = [outputs[self._places[name]] for name in output_names]
        return chosen if len(set(output_names)) == len(chosen) else [*map(deepcopy, chosen)]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return _described(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, with the shapes that the model declares."""
        return _described(self._model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return _described(self._model.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """The model's names, descriptions and metadata."""
        own = self._model.metadata
        fields = ("producer_name", "graph_name", "domain", "doc_string", "graph_doc_string", "model_version")
        values: list[Any] = [*(own[name] for name in fields), dict(own["metadata_props"])]
        return ModelMetadata(*values)

    def get_providers(self) -> list[str]:
        """The CPU's."""
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """None, for the CPU's provider."""
        return {_CPU: {}}

    def get_session_options(self) -> Any:
        """Those that it was made with."""
        return self._options

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """Check that the CPU is among the providers."""
        names = [each if isinstance(each, str) else each[0] for each in providers or [_CPU]]
        if _CPU not in names:
            raise ValueError(
                f"a session runs on the CPU, so providers must include {_CPU!r}, got {providers!r}"
            )
