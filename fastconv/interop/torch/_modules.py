"""Subclasses of PyTorch's modules that run on fastconv, and `accelerate`, which applies them."""

import copy
from functools import cache
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from fastconv.interop.torch._conv import Layer, convolve
from fastconv.interop.torch._recurrent import run_module
from fastconv.interop.torch._tensors import can_take

M = TypeVar("M", bound=nn.Module)


class _Accelerated:
    """Adds no state to a module. Its classes are made at run time, so a pickle names the original class."""

    _original_class: type

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _new_module, (self._original_class,), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets PyTorch's own module."""
        plain = copy.copy(self)
        plain.__class__ = self._original_class
        return plain


class _Conv(_Accelerated):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        in_pytorch = super()._conv_forward  # type: ignore[misc]
        if not can_take(input, weight, bias):
            return in_pytorch(input, weight, bias)
        if isinstance(self.padding, str) or self.padding_mode != "zeros":
            last_first = self._reversed_padding_repeated_twice
            pads = tuple(zip(last_first[-2::-2], last_first[::-2], strict=True))
        else:
            pads = tuple((pad, pad) for pad in _per_axis(self.padding, weight))
        stride, dilation = _per_axis(self.stride, weight), _per_axis(self.dilation, weight)
        layer = Layer(stride, pads, dilation, self.groups, self.padding_mode, None, in_pytorch)
        return convolve(layer, input, weight, bias)


class _ConvTranspose(_Accelerated):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        w, bias = self.weight, self.bias
        if self.padding_mode != "zeros" or not isinstance(self.padding, tuple):
            return super().forward(input, output_size)  # type: ignore[misc]
        rank = len(self.kernel_size)
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        options = (self.stride, self.padding, extra, self.groups, self.dilation)

        def in_pytorch(*tensors: Tensor) -> Tensor:
            return getattr(nn.functional, f"conv_transpose{rank}d")(*tensors, *options)

        if not can_take(input, w, bias):
            return in_pytorch(input, w, bias)
        pads = tuple((pad, pad) for pad in self.padding)
        stride, dilation = _per_axis(self.stride, w), _per_axis(self.dilation, w)
        layer = Layer(stride, pads, dilation, self.groups, "zeros", _per_axis(extra, w), in_pytorch)
        return convolve(layer, input, w, bias)


def _per_axis(value: Any, w: Tensor) -> tuple[int, ...]:
    """Models do assign plain integers to a module's options."""
    return tuple(value) if isinstance(value, tuple | list) else (value,) * (w.ndim - 2)


class _Recurrent(_Accelerated):
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        is_packed = isinstance(input, PackedSequence)
        fields: Any = input if is_packed else (input, None, None, None)
        x, batch_sizes, order, undo = fields
        is_pair = self.mode == "LSTM"
        given = [] if hx is None else list(hx) if is_pair and isinstance(hx, tuple | list) else [hx]
        state = weights = None
        if can_take(x, *given) and x.ndim in ((2,) if is_packed else (2, 3)):
            self._update_flat_weights()
            weights, is_single = self._flat_weights, x.ndim == 2 and not is_packed
            if not is_packed:
                x = x[:, None] if is_single else x.transpose(0, 1) if self.batch_first else x
            state = _initial_state(
                self, x, int(batch_sizes[0]) if is_packed else x.shape[1], given, is_single
            )
        if state is None or weights is None or x.shape[-1] != self.input_size or not can_take(x, *weights):
            return super().forward(input, hx)  # type: ignore[misc]
        if order is not None and given:
            state = [part.index_select(1, order) for part in state]
        y, *state = run_module(self, x, batch_sizes, state, weights)
        if is_packed:
            y = PackedSequence(y, batch_sizes, order, undo)
            state = state if undo is None else [part.index_select(1, undo) for part in state]
        elif is_single:
            y, state = y[:, 0], [part[:, 0] for part in state]
        elif self.batch_first:
            y = y.transpose(0, 1)
        return y, tuple(state) if is_pair else state[0]


def _initial_state(
    module: nn.RNNBase, x: Tensor, batch: int, given: list[Any], is_single: bool
) -> list[Tensor] | None:
    """Each part with its batch axis; None if PyTorch would refuse what is given."""
    slots, hidden = module.num_layers * (1 + module.bidirectional), module.hidden_size
    sizes = (module.proj_size or hidden, hidden) if module.mode == "LSTM" else (hidden,)
    if not given:
        return [x.new_zeros(slots, batch, size) for size in sizes]
    shapes = [(slots, size) if is_single else (slots, batch, size) for size in sizes]
    if [getattr(part, "shape", None) for part in given] != shapes:
        return None
    return [part[:, None] for part in given] if is_single else given


_OVERRIDES: dict[type, type] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _Conv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _ConvTranspose),
    **dict.fromkeys((nn.RNN, nn.LSTM, nn.GRU), _Recurrent),
}


@cache
def _accelerated_class(original: type) -> type:
    """Ours goes just before PyTorch's class, so that a subclass's own methods still come first."""
    if original in _OVERRIDES:
        bases = (_OVERRIDES[original], original)
    else:
        bases = (original, _accelerated_class(next(base for base in original.__mro__ if base in _OVERRIDES)))
    members: dict[str, Any] = {"_original_class": original, "__module__": __package__}
    if final := getattr(original, "cls_to_become", None):  # a lazy module takes this class at its first call
        members["cls_to_become"] = (
            _accelerated_class(final) if issubclass(final, tuple(_OVERRIDES)) else final
        )
    return type(original.__name__, bases, members)


def _new_module(original: type) -> Any:
    """Pickles refer to this function."""
    return object.__new__(_accelerated_class(original))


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
    CPU tensors of float32 and float64 run on fastconv, forward and backward, on ``torch.get_num_threads()``
    threads. All else runs on PyTorch: other devices and types, second derivatives, autocast and tracing.

    Examples
    --------
    >>> import torch
    >>> from fastconv.interop.torch import accelerate
    >>> model = accelerate(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()))
    >>> model(torch.ones(2, 3, 9, 9)).sum().backward()
    >>> model[0].weight.grad.shape
    torch.Size([8, 3, 3, 3])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if not isinstance(module, tuple(_OVERRIDES)) or isinstance(module, _Accelerated):
            continue
        original: Any = type(module)
        if parametrize.is_parametrized(module):
            # PyTorch gave this module a class of its own, and takes it away by going back to its base.
            base = _accelerated_class(original.__bases__[0])
            module.__class__ = type(original.__name__, (base,), dict(vars(original)))
        else:
            module.__class__ = _accelerated_class(original)
    return model
