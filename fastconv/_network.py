"""`Network`: a whole model as one program."""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from fastconv._api.explain import Whole
from fastconv._api.stored import check_pickle_format, restore_attributes, state_of
from fastconv._api.stream.function import FunctionStream
from fastconv._api.stream.state import StreamState
from fastconv._api.tracing.constants import Constants
from fastconv._api.tracing.function import TracedFunction
from fastconv._api.tracing.gradients import Differentiated
from fastconv._core import checks
from fastconv._planner.report import NetworkPlan, plan_of_call


def _run_model(model: Any, names: list[str], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if len(args) > len(names):
        raise TypeError(f"the model takes the inputs {names}, but got {len(args)} by position")
    feeds = dict(zip(names, args, strict=False))
    if keywords and (twice := sorted(feeds.keys() & keywords.keys())):
        raise TypeError(f"the inputs {twice} were given both by position and by name")
    outputs = model(feeds | keywords)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _called(run: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    return run(args, keywords)


class Network(Whole):
    """A function of arrays, compiled into one program whose steps are fused and share their threads.

    The function is called with tracers in place of its arrays, at the first call and again for each new
    class of sizes. It may use fastconv's functions and layers, and NumPy's operators, ufuncs, indexing,
    reductions and functions that arrange elements. What cannot be recorded raises `TypeError`, and so does
    a branch on an array's values. A network can be a decorator, and can be shared between threads.

    Parameters
    ----------
    function : callable
        Its arguments and results are arrays, or tuples, lists and dicts of them. Python numbers and
        strings may be among them, and each new value is traced anew. Arrays that it closes over are
        constants, copied when they are first traced.
    workers : int, optional
        The threads of the calls that name none themselves. As for `conv`.

    Notes
    -----
    The results have the shapes and types that the function gives, and its values but for rounding. They
    are new arrays in C order. A network pickles as its function or its ONNX model, and its options.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> layer = fc.Conv(np.ones((8, 8, 3, 3), "f"), padding=1)
    >>> @fc.Network
    ... def block(x):
    ...     return np.maximum(layer(x) + x, 0).mean(axis=(2, 3))
    >>> block(np.ones((2, 8, 16, 16), "f")).shape
    (2, 8)
    >>> [step.fused for step in fc.explain(block, np.ones((2, 8, 16, 16), "f")).steps]
    [('add', 'maximum'), ()]
    """

    __module__ = "fastconv"  # pickles name the public class
    __slots__ = ("_gradients", "_run", "_source", "_stream", "_workers")

    def __init__(self, function: Callable[..., Any], *, workers: int | None = None) -> None:
        if not callable(function):
            raise TypeError(
                f"function must be callable, got {checks.shown(function)}; "
                "for a model's file, use Network.from_onnx"
            )
        self._source: Any = function
        self._workers = checks.worker_count(workers)
        traced = TracedFunction(function, self._workers)
        self._run: Callable[..., Any] = traced.run
        self._gradients = Differentiated(function, traced.constants, self._workers)
        self._stream: Any = FunctionStream(traced, self._workers)

    @classmethod
    def from_onnx(cls, model: Any, *, workers: int | None = None) -> "Network":
        """Load an ONNX model. It needs the extra ``fastconv[onnx]``.

        Parameters
        ----------
        model : path, bytes or onnx.ModelProto
            What is not a model, or has operators that cannot be run, raises `ValueError`.
        workers : int, optional
            As for `conv`.

        Returns
        -------
        Network
            It takes the model's inputs by position or by name, and overridable initializers by name.
        """
        network = cls.__new__(cls)
        network._load(model, workers)
        return network

    def _load(self, model: Any, workers: int | None) -> None:
        from fastconv._onnx.model import Model  # it needs an extra
        from fastconv._onnx.stream import ModelStream

        self._workers = checks.worker_count(workers)
        self._source = loaded = Model(model, self._workers)
        self._run = partial(_run_model, loaded, [info.name for info in loaded.inputs])
        self._gradients = Differentiated(partial(_called, self._run), Constants(), self._workers)
        self._stream = ModelStream(loaded)

    @property
    def _is_model(self) -> bool:
        return isinstance(self._run, partial)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Run it on inputs of any batch and size.

        Returns
        -------
        ndarray, or what else the function returns
            An ONNX model with several outputs gives a tuple. No later call changes them.
        """
        return self._run(args, keywords)

    def stream(
        self,
        chunk: Any,
        state: StreamState | None = None,
        *,
        flush: bool = False,
        axis: int | None = None,
        **keywords: Any,
    ) -> tuple[Any, StreamState | None]:
        """Run it on the next piece of a signal.

        A network that needs its whole signal raises `ValueError`, which names the op.

        Parameters
        ----------
        chunk : array_like, or a tuple of them
            Of any length, even 0. A tuple holds equally long pieces of the network's first inputs.
        state : StreamState, optional
            None at the start, and then what the last call returned.
        flush : bool
            The signal ends with this chunk, so the outputs that were held back come too.
        axis : int, optional
            The chunk's axis of time. By default it is the last spatial axis of the network's convolutions
            and pools, or the steps of its recurrent layers.
        **keywords
            Inputs that have no axis of time, such as a speaker's embedding. Pass them with each chunk.

        Returns
        -------
        y : ndarray, or what else the function returns
            The outputs that no later chunk can change, and that were not given before. The pieces, joined,
            are the result for the whole signal.
        state : StreamState
            For the next call. After a flush it is None.

        Examples
        --------
        >>> import fastconv as fc
        >>> smooth = fc.Conv([[[1.0, 1, 1]]], padding=1)
        >>> net = fc.Network(lambda x: smooth(x) + 10 * x)
        >>> first, state = net.stream([[[1.0, 2]]])
        >>> last, state = net.stream([[[3.0]]], state, flush=True)
        >>> first, last
        (array([[[13.]]]), array([[[26., 35.]]]))
        """
        chunks = chunk if type(chunk) is tuple and chunk else (chunk,)
        return self._stream.advance(chunks, state, flush, axis, keywords)  # type: ignore[no-any-return]

    def profile(self, /, *args: Any, **keywords: Any) -> NetworkPlan:
        """`explain` for these inputs, with each step's least time in about half a second of calls.

        Returns
        -------
        NetworkPlan
            It prints as a table. The steps are started one by one, which adds about a microsecond to each.
        """
        return plan_of_call(partial(self._run, args, keywords), True)

    def _explain(self, /, *args: Any, **keywords: Any) -> NetworkPlan:
        return plan_of_call(partial(self._run, args, keywords), False)

    def _vjp(self, /, *args: Any, **keywords: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        return self._gradients.vjp(args, keywords)

    def __getstate__(self) -> dict[str, Any]:
        source = {"onnx": self._source.to_bytes()} if self._is_model else {"function": self._source}
        return state_of(self, Network, **source, options={"workers": self._workers})

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format("Network", state.get("format"))
        if "onnx" in state:
            self._load(state["onnx"], **state["options"])
        else:
            Network.__init__(self, state["function"], **state["options"])
        restore_attributes(self, state)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a decorator it has its function's name, so pickle finds it there, and not the function."""
        module, name = (getattr(self._source, own, "") for own in ("__module__", "__qualname__"))
        if name and getattr(sys.modules.get(module), name, None) is self:
            return resolve_name, (f"{module}:{name}",)
        return super().__reduce_ex__(max(protocol, 2))

    def __repr__(self) -> str:
        source = self._source
        name = f"<ONNX: {source.name}>" if self._is_model else getattr(source, "__qualname__", repr(source))
        return f"Network({name}{'' if self._workers is None else f', workers={self._workers}'})"
