"""Subclasses of PyTorch's modules that run on fastconv, and `accelerate`, which applies them."""

import copy
from functools import cache
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from fastconv.interop.torch._conv import convolve
from fastconv.interop.torch._layer import layer_of
from fastconv.interop.torch._recurrent import run_module, stack_of
from fastconv.interop.torch._tensors import can_take

M = TypeVar("M", bound=nn.Module)


class _Accelerated:
    """Adds no state to a module. Its classes are made at run time, so a pickle names the original class."""

    _original_class: type
    _pytorch_class: type  #: the one of PyTorch's nine that the original derives from

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _new_module, (self._original_class,), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets PyTorch's own module."""
        plain = copy.copy(self)
        plain.__class__ = self._original_class
        return plain


class _Conv(_Accelerated):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = None
        if can_take(input, weight, bias):
            y = convolve(layer_of(self, _RANKS[self._pytorch_class], weight), input, weight, bias)
        return super()._conv_forward(input, weight, bias) if y is None else y  # type: ignore[misc]


class _ConvTranspose(_Accelerated):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros" or not isinstance(self.padding, tuple):
            return super().forward(input, output_size)  # type: ignore[misc]
        w, bias, rank, y = self.weight, self.bias, _RANKS[self._pytorch_class], None
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        if can_take(input, w, bias):
            y = convolve(layer_of(self, rank, w, extra), input, w, bias)
        if y is not None:
            return y
        # Not `super().forward`, which would evaluate a parametrized weight a second time.
        options = (self.stride, self.padding, extra, self.groups, self.dilation)
        return getattr(nn.functional, f"conv_transpose{rank}d")(input, w, bias, *options)


class _Recurrent(_Accelerated):
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        is_packed = isinstance(input, PackedSequence)
        fields: Any = input if is_packed else (input, None, None, None)
        x, batch_sizes, order, undo = fields
        is_pair = isinstance(self, nn.LSTM)
        given = [] if hx is None else list(hx) if is_pair and isinstance(hx, tuple | list) else [hx]
        state = stack = None
        if can_take(x, *given) and x.ndim in ((2,) if is_packed else (2, 3)):
            self._update_flat_weights()
            weights, is_single = self._flat_weights, x.ndim == 2 and not is_packed
            stack = stack_of(self, batch_sizes) if can_take(x, *weights) else None
            if not is_packed:
                x = x[:, None] if is_single else x.transpose(0, 1) if self.batch_first else x
            state = _initial_state(
                self, x, int(batch_sizes[0]) if is_packed else x.shape[1], given, is_single
            )
        if state is None or stack is None or x.shape[-1] != self.input_size:
            return super().forward(input, hx)  # type: ignore[misc]
        if order is not None and given:
            state = [part.index_select(1, order) for part in state]
        y, *state = run_module(stack, self.dropout if self.training else 0, x, state, weights)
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


_RANKS: dict[type, int] = {
    **{nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3},
    **{nn.ConvTranspose1d: 1, nn.ConvTranspose2d: 2, nn.ConvTranspose3d: 3},
}
_OVERRIDES: dict[type, type] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _Conv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _ConvTranspose),
    **dict.fromkeys((nn.RNN, nn.LSTM, nn.GRU), _Recurrent),
}


@cache
def _accelerated_class(original: type) -> type:
    """Ours goes just before PyTorch's class, so that a subclass's own methods still come first."""
    pytorchs = next(base for base in original.__mro__ if base in _OVERRIDES)
    bases = (
        (_OVERRIDES[original], original) if original is pytorchs else (original, _accelerated_class(pytorchs))
    )
    members: dict[str, Any] = {
        "_original_class": original,
        "_pytorch_class": pytorchs,
        "__module__": __package__,
    }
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
