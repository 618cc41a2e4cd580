"""A piece as one node of PyTorch's autograd, around `fc.vjp` of its network."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastconv as fc
from fastconv.interop.torch._tensors import (
    array_of,
    event,
    is_plain_backward,
    pytorchs_gradients,
    tensor_of,
    untraced,
)


class Role(Enum):
    """How an argument is kept for the backward pass."""

    SAVED = auto()  #: as it is, so that a change before that pass is an error, as it is eagerly
    COPIED = auto()  #: eagerly it may be changed
    UPDATED = auto()  #: running statistics, which the backward pass does not read


def differentiable(piece: Any, given: Sequence[Any]) -> tuple[Tensor, ...]:
    pairs = zip(given, piece.roles, strict=True)
    results: tuple[Tensor, ...] = _Network.apply(
        piece,
        *[own.clone() if role is Role.COPIED and isinstance(own, Tensor) else own for own, role in pairs],
    )
    return results


def for_another_pass(piece: Any, given: Sequence[Any]) -> list[Any]:
    """The arguments of a forward pass that must not update the statistics again."""
    pairs = zip(given, piece.roles, strict=True)
    return [own.clone() if role is Role.UPDATED else own for own, role in pairs]


def _arguments(ctx: Any, saved: Sequence[Tensor]) -> list[Any]:
    remaining = iter(saved)
    return for_another_pass(ctx.piece, [next(remaining) if own is ... else own for own in ctx.unsaved])


class _Network(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Any, *given: Any) -> tuple[Tensor, ...]:
        with event("network"):
            arrays, backward = fc.vjp(piece.network, *piece.arguments(given))
        # The tape hangs on a saved tensor, so that it is freed when autograd frees those.
        carrier: Any = torch.empty(0, device="cpu")
        carrier.fastconv_backward = backward
        pairs = zip(given, piece.roles, strict=True)
        ctx.unsaved = [
            ... if isinstance(own, Tensor) and role is not Role.UPDATED else own for own, role in pairs
        ]
        ctx.save_for_backward(
            carrier, *[own for own, left in zip(given, ctx.unsaved, strict=True) if left is ...]
        )
        ctx.set_materialize_grads(False)
        ctx.piece, results, needs = piece, piece.tensors(arrays), ctx.needs_input_grad[1:]
        reached = zip(results, piece.reaches, strict=True)
        ctx.mark_non_differentiable(*[y for y, reach in reached if not any(needs[i] for i in reach)])
        return tuple(results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (carrier, *saved), piece = ctx.saved_tensors, ctx.piece
        # What no gradient reaches gets None and not zeros, which an optimizer would take a step on.
        reached = set().union(
            *(own for own, dy in zip(piece.reaches, gradients, strict=True) if dy is not None)
        )
        needs = [needed and i in reached for i, needed in enumerate(ctx.needs_input_grad[1:])]
        if not any(needs):
            return (None,) * (1 + len(needs))
        if not is_plain_backward(*gradients):
            return None, *pytorchs_gradients(
                piece.in_pytorch.forward, _arguments(ctx, saved), needs, gradients
            )
        with event("network_backward"):
            # Checkpointing and other hooks on saved tensors drop the tape.
            backward = getattr(carrier, "fastconv_backward", None)
            backward = backward or fc.vjp(piece.network, *piece.arguments(_arguments(ctx, saved)))[1]
            found = backward(piece.in_memory_order(list(map(array_of, gradients))), needs=needs)
        return None, *(
            tensor_of(np.asarray(own)) if needed else None for own, needed in zip(found, needs, strict=True)
        )
