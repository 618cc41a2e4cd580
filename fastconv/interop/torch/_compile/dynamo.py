"""All that reaches into Dynamo's internals.

Dynamo ends a graph at an RNN, LSTM or GRU, and leaves the rest of that function uncompiled. Its own
`allow_rnn` would hold for every back end, and unrolls the steps, so that each length is compiled anew. So
for this back end alone, such a module's `forward` is traced as one node, `recurrence`.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import config, exc, variables
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder

from fastconv.interop.torch._modules import OVERRIDES
from fastconv.interop.torch._operators import is_stand_in
from fastconv.interop.torch._recurrent import Form, Stack, form_of, join_results, recur, split_arguments
from fastconv.interop.torch._tensors import needs_gradient, why_not, why_not_kind, why_not_now

_FORWARDS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward, vars(OVERRIDES[nn.RNN][0])["forward"])


def origin() -> tuple[str, CodeType | None]:
    """Dynamo's name for the graph that it is compiling, and the code of the function that it comes from."""
    if (name := torch._guards.CompileContext.current_compile_id()) is None:
        return "0", None
    code = InstructionTranslator.current_tx().f_code
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)
    return str(name), code if resumed is None else resumed.code


def _described(stack: Stack, x: Tensor, *rest: Tensor) -> list[Tensor]:
    """Stand-ins for the results of a stack."""
    state = rest[: stack.parts]
    shapes = [(*x.shape[:-1], state[0].shape[-1] * (1 + stack.bidirectional)), *(own.shape for own in state)]
    return [x.new_empty(shape, requires_grad=needs_gradient(x, *rest)).clone() for shape in shapes]


def _with_order(x: Tensor, given: Sequence[Tensor], packing: tuple[Any, ...]) -> tuple[Any, ...]:
    """Sorted sequences have no order whose length is the batch. Without a state, that depends on data."""
    batch_sizes, order, undo = packing
    if batch_sizes is None or order is not None:
        return packing
    batch = given[0].shape[-2] if given else x.fake_mode.shape_env.create_unbacked_symint()
    torch._check(batch > 0)
    return batch_sizes, batch_sizes.new_empty(batch), undo


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def recurrence(
    x: Tensor, given: Sequence[Tensor], weights: Sequence[Tensor], packing: tuple[Any, ...], form: Any
) -> list[Tensor]:
    """y and each part of the state. `form` has the fields of `Form`."""
    tensors, results = (x, *given, *weights), None
    is_alike = all(is_stand_in(own) and own.dtype == x.dtype and own.is_cpu for own in tensors)
    if all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors):
        run = Stack.in_pytorch if why_not(*tensors) else Stack.__call__
        results = recur(Form(*form), x, packing, given, weights, run)
    elif is_alike and x.numel() and not (why_not_now() or why_not_kind(x)):
        results = recur(Form(*form), x, _with_order(x, given, packing), given, weights, _described)
    if results is None:
        raise exc.Unsupported("fastconv leaves this call of a recurrent module to PyTorch")
    return results


def _forward(module: Any, input: Any, hx: Any = None) -> Any:
    x, packing, given = split_arguments(module, input, hx)
    weights = [getattr(module, name) for name in module._flat_weights_names]
    return join_results(recurrence(x, given, weights, packing, form_of(module)), packing)


def trace_recurrent_modules_for(backend: Callable[..., Any]) -> None:
    wrap_module, call_function = VariableBuilder.wrap_module, variables.UserFunctionVariable.call_function

    def is_ours(tx: Any) -> bool:
        own = tx.output.compiler_fn
        while inner := getattr(own, "_torchdynamo_orig_backend", None) or getattr(own, "compiler_fn", None):
            own = inner
        return own is backend

    @wraps(wrap_module)
    def wrap(self: Any, value: Any, *args: Any, **options: Any) -> Any:
        if not (isinstance(value, nn.RNNBase) and is_ours(self.tx)):
            return wrap_module(self, value, *args, **options)
        with config.patch(allow_rnn=True):
            return wrap_module(self, value, *args, **options)

    @wraps(call_function)
    def call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(self, "fn", None) is forward for forward in _FORWARDS) and is_ours(tx):
            self, args = variables.UserFunctionVariable(_forward), [*self.self_args(), *args]
        return call_function(self, tx, args, kwargs)

    VariableBuilder.wrap_module, variables.UserFunctionVariable.call_function = wrap, call
