"""Recurrent networks on tensors, with autograd."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

import fastconv as fc
from fastconv.interop.torch._tensors import (
    Array,
    array_of,
    event,
    is_plain_backward,
    needs_gradient,
    pytorchs_gradients,
    tensor_of,
    untraced,
    workers,
)

#: For each of PyTorch's modes: our function, its options, and PyTorch's operator.
MODES: dict[str, tuple[Callable[..., Any], dict[str, Any], Callable[..., Any]]] = {
    "LSTM": (fc.lstm, {}, torch.lstm),
    "GRU": (fc.gru, {}, torch.gru),
    "RNN_TANH": (fc.rnn, {"activation": "tanh"}, torch.rnn_tanh),
    "RNN_RELU": (fc.rnn, {"activation": "relu"}, torch.rnn_relu),
}


class Stack(NamedTuple):
    """Layers with no dropout between them. They take x, each part of the state, and the weights."""

    mode: str
    names: Sequence[str]  #: of the weights
    layers: int
    bidirectional: bool
    batch_sizes: Tensor | None  #: if x is a `PackedSequence`'s data; else it is (T, N, inputs)

    @property
    def parts(self) -> int:
        return 2 if self.mode == "LSTM" else 1

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        """y, then each part of the state."""
        if needs_gradient(*tensors):
            results: Sequence[Tensor] = _Recurrence.apply(self, *tensors)
            return results
        with event(self.mode.lower()):
            arguments, options = self.arguments(tensors)
            return self.tensors(*MODES[self.mode][0](*arguments, **options))

    def in_pytorch(self, x: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        state, weights = self.joined(rest[: self.parts]), rest[self.parts :]
        shared = (state, weights, "bias_ih_l0" in self.names, self.layers, 0.0, True, self.bidirectional)
        arguments = (x, *shared, False) if self.batch_sizes is None else (x, self.batch_sizes, *shared)
        results: Sequence[Tensor] = MODES[self.mode][2](*arguments)
        return results

    def joined(self, parts: Sequence[Any]) -> Any:
        return tuple(parts) if self.parts == 2 else parts[0]

    def present(self) -> Array | None:
        """For packed data, whether each sample has each step, (T, N). The data lists those that do."""
        if self.batch_sizes is None:
            return None
        counts = self.batch_sizes.numpy()
        mask: Array = np.arange(counts[0]) < counts[:, None]
        return mask

    def padded(self, data: Tensor | None) -> Array | None:
        """The steps past each sample's length are never read, and so are left unset."""
        array: Array | None = array_of(data)
        if array is None or (present := self.present()) is None:
            return array
        padded = np.empty((*present.shape, array.shape[1]), array.dtype)
        padded[present] = array
        return padded

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arrays, present = [array_of(tensor) for tensor in tensors[1:]], self.present()
        weights = dict(zip(self.names, arrays[self.parts :], strict=True))
        lengths = None if present is None else present.sum(0)
        options = {**MODES[self.mode][1], "lengths": lengths, "workers": workers()}
        return (self.padded(tensors[0]), weights, self.joined(arrays[: self.parts])), options

    def tensors(self, sequence: Array, state: Any) -> tuple[Tensor, ...]:
        present = self.present()
        arrays = (
            sequence if present is None else sequence[present],
            *(state if self.parts == 2 else [state]),
        )
        return tuple(map(tensor_of, arrays))

    def vjp(self, tensors: Sequence[Tensor]) -> tuple[Any, Callable[..., Any]]:
        with event(self.mode.lower()):
            arguments, options = self.arguments(tensors)
            return fc.vjp(MODES[self.mode][0], *arguments, **options)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, *tensors: Tensor) -> tuple[Tensor, ...]:
        result, backward = stack.vjp(tensors)
        # The tape hangs on a saved tensor, so that it is freed when autograd frees those.
        carrier: Any = torch.empty(0, device="cpu")
        carrier.fastconv_backward = backward
        ctx.save_for_backward(carrier, *tensors)
        ctx.set_materialize_grads(False)
        ctx.stack = stack
        return stack.tensors(*result)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (carrier, *tensors), stack, needs = ctx.saved_tensors, ctx.stack, ctx.needs_input_grad[1:]
        if all(gradient is None for gradient in gradients):
            return (None,) * (1 + len(tensors))
        if not is_plain_backward(*gradients):
            return (None, *pytorchs_gradients(stack.in_pytorch, tensors, needs, gradients))
        # Checkpointing and other hooks on saved tensors drop the tape.
        backward = getattr(carrier, "fastconv_backward", None) or stack.vjp(tensors)[1]
        dresult = stack.joined([array_of(gradient) for gradient in gradients[1:]])
        with event(f"{stack.mode.lower()}_backward"):
            dx, dweights, dstate = backward(stack.padded(gradients[0]), dresult)
        found = (*stack.tensors(dx, dstate), *(tensor_of(dweights[name]) for name in stack.names))
        return (None, *(gradient if needed else None for gradient, needed in zip(found, needs, strict=True)))


@lru_cache(256)
def _shapes(
    mode: str, inputs: int, hidden: int, projection: int, layers: int, bidirectional: bool, bias: bool
) -> dict[str, tuple[int, ...]]:
    """The weights that these options call for, in PyTorch's order."""
    rows, outputs = {"LSTM": 4, "GRU": 3}.get(mode, 1) * hidden, projection or hidden
    shapes: dict[str, tuple[int, ...]] = {}
    suffixes = ("", "_reverse") if bidirectional else ("",)
    for layer, suffix in product(range(layers), suffixes):
        own: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, len(suffixes) * outputs if layer else inputs),
            "weight_hh": (rows, outputs),
            **({"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}),
            **({"weight_hr": (projection, hidden)} if projection else {}),
        }
        shapes |= {f"{kind}_l{layer}{suffix}": shape for kind, shape in own.items()}
    return shapes


class Form(NamedTuple):
    """A module's attributes as they are, valid or not."""

    kind: str  #: the name of PyTorch's class
    mode: Any
    inputs: Any
    hidden: Any
    projection: Any
    layers: Any
    bidirectional: Any
    bias: Any
    batch_first: Any
    dropout: Any  #: 0 unless it is training

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return _shapes(self.mode, *map(int, self[2:6]), self.bidirectional, self.bias)

    def stack(self, weights: Sequence[Any], batch_sizes: Tensor | None) -> Stack | None:
        """None if the module was changed so that its class, its options and its weights disagree."""
        mode = self.mode
        if (
            mode not in MODES
            or mode.partition("_")[0] != self.kind
            or (self.projection and mode != "LSTM")
            or any(type(flag) is not bool for flag in (self.bidirectional, self.bias, self.batch_first))
        ):
            return None
        shapes = self.shapes()
        if [getattr(weight, "shape", None) for weight in weights] != list(shapes.values()):
            return None
        return Stack(mode, list(shapes), self.layers, self.bidirectional, batch_sizes)

    def state(self, x: Tensor, batch: int, given: Sequence[Any], is_single: bool) -> list[Tensor] | None:
        """Each part with its batch axis; None if PyTorch would refuse what is given."""
        slots, hidden = self.layers * (1 + self.bidirectional), self.hidden
        sizes = (self.projection or hidden, hidden) if self.mode == "LSTM" else (hidden,)
        if not given:
            return [x.new_zeros(slots, batch, size) for size in sizes]
        shapes = [(slots, size) if is_single else (slots, batch, size) for size in sizes]
        if [getattr(part, "shape", None) for part in given] != shapes:
            return None
        return [part[:, None] for part in given] if is_single else list(given)


def form_of(module: Any) -> tuple[Any, ...]:
    """The fields of its `Form`."""
    kind = "LSTM" if isinstance(module, nn.LSTM) else "GRU" if isinstance(module, nn.GRU) else "RNN"
    sizes = module.input_size, module.hidden_size, module.proj_size, module.num_layers
    flags = module.bidirectional, module.bias, module.batch_first
    return kind, module.mode, *sizes, *flags, module.dropout if module.training else 0


def split_arguments(module: Any, input: Any, hx: Any) -> tuple[Any, tuple[Any, ...], list[Any]]:
    """The data, the other three fields of a `PackedSequence` or else None for each, and the state's parts."""
    x, *packing = input if isinstance(input, PackedSequence) else (input, None, None, None)
    is_pair = isinstance(module, nn.LSTM) and isinstance(hx, (tuple, list))
    return x, tuple(packing), [] if hx is None else list(hx) if is_pair else [hx]


def join_results(results: Sequence[Tensor], packing: tuple[Any, ...]) -> Any:
    """What the module returns."""
    y = results[0] if packing[0] is None else PackedSequence(results[0], *packing)
    return y, tuple(results[1:]) if len(results) == 3 else results[1]


def recur(
    form: Form,
    x: Tensor,
    packing: tuple[Any, ...],
    given: Sequence[Any],
    weights: Sequence[Tensor],
    run: Callable[..., Sequence[Tensor]] = Stack.__call__,
) -> list[Tensor] | None:
    """y and each part of the state; None for a call that PyTorch refuses. `run` computes a `Stack`."""
    batch_sizes, order, undo = packing
    is_packed, stack = batch_sizes is not None, form.stack(weights, batch_sizes)
    if stack is None or x.ndim not in ((2,) if is_packed else (2, 3)) or x.shape[-1] != form.inputs:
        return None
    is_single = x.ndim == 2 and not is_packed
    if is_packed:
        batch = int(batch_sizes[0]) if order is None else order.shape[0]
    else:
        x = x[:, None] if is_single else x.transpose(0, 1) if form.batch_first else x
        batch = x.shape[1]
    if (state := form.state(x, batch, given, is_single)) is None:
        return None
    if order is not None and given:
        state = [part.index_select(1, order) for part in state]
    y, *state = _with_dropout(run, stack, form.dropout, x, state, weights)
    if is_packed:
        return [y, *(part if undo is None else part.index_select(1, undo) for part in state)]
    if is_single:
        return [part[:, 0] for part in (y, *state)]
    return [y.transpose(0, 1) if form.batch_first else y, *state]


def _with_dropout(
    run: Callable[..., Sequence[Tensor]],
    stack: Stack,
    dropout: float,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> Sequence[Tensor]:
    """All of a module's layers, with its dropout between them."""
    layers, names = stack.layers, stack.names
    if not dropout or layers == 1:
        return run(stack, x, *state, *weights)
    count, finals = len(names) // layers, []
    single = stack._replace(names=names[:count], layers=1)
    for layer, own_state in enumerate(zip(*(part.chunk(layers) for part in state), strict=True)):
        x = torch.nn.functional.dropout(x, dropout) if layer else x
        x, *final = run(single, x, *own_state, *weights[layer * count : (layer + 1) * count])
        finals.append(final)
    return (x, *map(torch.cat, zip(*finals, strict=True)))
