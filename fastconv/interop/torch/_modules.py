"""Subclasses of PyTorch's modules that run on fastconv, which `accelerate` applies and `restore` removes."""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from fastconv.interop.torch._conv import convolve
from fastconv.interop.torch._layer import Options
from fastconv.interop.torch._recurrent import Form, form_of, join_results, recur, split_arguments
from fastconv.interop.torch._tensors import untraced, why_not

M = TypeVar("M", bound=nn.Module)
#: Why PyTorch ran the latest call, for each accelerated module of which that is so.
FALLBACKS = WeakIdKeyDictionary()


def _is_taken(module: nn.Module, result: object) -> bool:
    """A string is the reason why not."""
    if type(result) is str:
        FALLBACKS[module] = result
        return False
    if FALLBACKS.data:
        FALLBACKS.pop(module, None)
    return True


class _LikeOriginal(type):
    """PyTorch's fusion and quantization look a module's class up in tables, where they find the original."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_original_class", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_original_class", cls))


class Accelerated:
    """Adds no state to a module. Its classes are made at run time, so a pickle names the original class."""

    _original_class: type
    _rank: int  #: of a convolution

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _new_module, (self._original_class,), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets PyTorch's own module."""
        plain = copy.copy(self)
        plain.__class__ = self._original_class
        return plain

    def __setattr__(self: Any, name: str, value: Any) -> None:
        """Quantization replaces the modules that it gives a `qconfig`, and takes only their exact classes."""
        super().__setattr__(name, value)
        if name == "qconfig" and value is not None:
            _restore(self)

    def _convolve(self: Any, x: Tensor, w: Tensor, bias: Tensor | None, extra: Any) -> Tensor:
        mode = self.padding_mode
        last_first = None if mode == "zeros" else tuple(self._reversed_padding_repeated_twice)
        options = self._rank, self.stride, self.padding, self.dilation, self.groups, mode, last_first, extra
        if torch.compiler.is_dynamo_compiling():
            from fastconv.interop.torch._operators import convolution  # it loads Dynamo, which takes a second

            return convolution(x, w, bias, options)
        y = convolve(options, x, w, bias)
        return y if _is_taken(self, y) else Options(*options).in_pytorch(x, w, bias)


class _Conv(Accelerated):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve(input, weight, bias, None)


class _ConvTranspose(Accelerated):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros" or not isinstance(self.padding, tuple):
            return super().forward(input, output_size)  # type: ignore[misc]
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, self._rank, self.dilation
        )
        return self._convolve(input, self.weight, self.bias, tuple(extra))


@untraced
def _recur(module: Any, input: Any, hx: Any) -> Any:
    """What the module returns, or None if the call is left to PyTorch."""
    x, packing, given = split_arguments(module, input, hx)
    results: Any = why_not(x, *given)
    if results is None:
        module._update_flat_weights()
        weights = module._flat_weights
        results = why_not(x, *weights) or recur(Form(*form_of(module)), x, packing, given, weights)
    is_taken = _is_taken(module, results or "the options do not fit the tensors")
    return join_results(results, packing) if is_taken else None


class _Recurrent(Accelerated):
    def forward(self, input: Any, hx: Any = None) -> Any:
        """Dynamo ends its graph before a recurrent module, unless it is told to trace PyTorch's operator."""
        results = None
        if not (torch.compiler.is_dynamo_compiling() and torch._dynamo.config.allow_rnn):
            results = _recur(self, input, hx)
        return results or super().forward(input, hx)  # type: ignore[misc]


#: For each of PyTorch's classes, what overrides it, and its spatial axes.
OVERRIDES: dict[type, tuple[type, int]] = {
    **{getattr(nn, f"Conv{rank}d"): (_Conv, rank) for rank in (1, 2, 3)},
    **{getattr(nn, f"ConvTranspose{rank}d"): (_ConvTranspose, rank) for rank in (1, 2, 3)},
    **dict.fromkeys((nn.RNN, nn.LSTM, nn.GRU), (_Recurrent, 0)),
}


@cache
def _metaclass(original: type) -> type:
    return _LikeOriginal if original is type else type(original.__name__, (_LikeOriginal, original), {})


@cache
def _accelerated_class(original: type) -> type:
    """Ours goes just before PyTorch's class, so that a subclass's own methods still come first."""
    pytorchs = next(base for base in original.__mro__ if base in OVERRIDES)
    override, rank = OVERRIDES[pytorchs]
    bases = (override, original) if original is pytorchs else (original, _accelerated_class(pytorchs))
    # By `__module__`, torch.fx decides whether to keep a module whole.
    members: dict[str, Any] = {"_original_class": original, "_rank": rank, "__module__": original.__module__}
    if final := getattr(original, "cls_to_become", None):  # a lazy module takes this class at its first call
        members["cls_to_become"] = _accelerated_class(final) if issubclass(final, tuple(OVERRIDES)) else final
    made: type = _metaclass(type(original))(original.__name__, bases, members)
    return made


def _new_module(original: type) -> Any:
    """Pickles refer to this function."""
    return object.__new__(_accelerated_class(original))


def _set_class(module: nn.Module, new: type) -> None:
    if parametrize.is_parametrized(module):
        # PyTorch gave this module a class of its own, and takes it away by going back to its base.
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def _restore(module: Any) -> None:
    _set_class(module, module._original_class)
    FALLBACKS.pop(module, None)


def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules: Iterator[nn.Module] = model.modules()
    return modules


def accelerate(model: M) -> M:
    """Make a model's convolution, transposed convolution, RNN, LSTM and GRU modules run on fastconv.

    Parameters
    ----------
    model : torch.nn.Module
        It is changed in place: each such module becomes an instance of a subclass of its class. Parameters,
        hooks and the ``state_dict()`` stay as they are, and each call reads the weights anew.

    Returns
    -------
    torch.nn.Module
        `model`.

    Notes
    -----
    CPU tensors of float32, float64 and bfloat16 run on fastconv, forward and backward, on
    ``torch.get_num_threads()`` threads. On a CUDA device, depthwise and grouped convolutions do so where
    that is quicker. All else runs on PyTorch: other devices and types, second derivatives, autocast on
    the CPU, and export. `report` says which is which.

    Examples
    --------
    >>> import torch
    >>> from fastconv.interop.torch import accelerate
    >>> model = accelerate(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()))
    >>> model(torch.ones(2, 3, 9, 9)).sum().backward()
    >>> model[0].weight.grad.shape
    torch.Size([8, 3, 3, 3])
    """
    for module in modules_of(model):
        if isinstance(module, tuple(OVERRIDES)) and not isinstance(module, Accelerated):
            _set_class(module, _accelerated_class(parametrize.type_before_parametrizations(module)))
    return model


def restore(model: M) -> M:
    """Undo `accelerate`: each module gets its own class back.

    Parameters
    ----------
    model : torch.nn.Module
        It is changed in place.

    Returns
    -------
    torch.nn.Module
        `model`.

    Examples
    --------
    >>> import torch
    >>> from fastconv.interop.torch import accelerate, restore
    >>> type(restore(accelerate(torch.nn.GRU(2, 3)))) is torch.nn.GRU
    True
    """
    for module in modules_of(model):
        if isinstance(module, Accelerated):
            _restore(module)
    return model
