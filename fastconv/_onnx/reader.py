"""Turns a model's messages into nodes: resolves names and opsets, inlines functions, and checks all of it."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from fastconv._core.dtypes import Array
from fastconv._onnx import contrib
from fastconv._onnx.files import Weights, dtype_of
from fastconv._onnx.nodes import Body, Declared, Node, handover, in_order, needed_for
from fastconv._onnx.operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS, why_not

#: Of a model, once its functions are inlined.
MOST_NODES = 250_000
#: Of functions and bodies within each other.
MOST_LEVELS = 64
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


class Signature(NamedTuple):
    """An operator's schema at one opset."""

    version: int
    inputs: range
    outputs: range
    required_inputs: tuple[int, ...]
    types: dict[str, int]  #: of its attributes
    defaults: dict[str, Any]
    required: frozenset[str]
    function: Any  #: the body that defines it, if it has no translator


def _plain_value(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    return value.decode() if attribute.type == AttributeProto.STRING else value


@lru_cache(1024)
def signature_of(op: str, opset: int) -> Signature | None:
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    attributes, single = schema.attributes, onnx.defs.OpSchema.FormalParameterOption.Single
    is_defined = op not in OPERATORS and schema.has_function
    return Signature(
        schema.since_version,
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        tuple(i for i, formal in enumerate(schema.inputs) if formal.option == single),
        {name: int(own.type) for name, own in attributes.items()},
        {name: _plain_value(own.default_value) for name, own in attributes.items() if own.default_value.type},
        frozenset(name for name, own in attributes.items() if own.required),
        schema.function_body if is_defined else None,
    )


def _spelled(kind: Any) -> tuple[str, Any]:
    """A type's name, and the message of the tensors in it."""
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        inner, tensor = _spelled(getattr(kind, field).elem_type)
        return f"{'seq' if field == 'sequence_type' else 'optional'}({inner})", tensor
    if field != "tensor_type" or not kind.tensor_type.elem_type:
        return "" if field in (None, "tensor_type") else field.removesuffix("_type"), None
    dtype_of(kind.tensor_type.elem_type)
    return f"tensor({TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()})", kind.tensor_type


def declared(info: Any) -> Declared:
    spelled, tensor = _spelled(info.type)
    shape = None
    if tensor is not None and tensor.HasField("shape") and "seq" not in spelled:
        sizes = [
            (dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None)
            for dim in tensor.shape.dim
        ]
        shape = tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
    return Declared(info.name, spelled, shape, None if tensor is None else dtype_of(tensor.elem_type))


def _opset_of(imports: Iterable[Any], default: int | None) -> int | None:
    return next((int(each.version) for each in imports if each.domain in ("", "ai.onnx")), default)


class Scope(NamedTuple):
    names: dict[str, int | None]
    outer: "Scope | None"
    opset: int | None
    attributes: dict[str, Any]  #: of the function's call
    level: int

    def find(self, name: str, reader: str) -> int | None:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            scope = scope.outer
        if name:
            raise ValueError(f"{reader} reads {name!r}, which is no input, initializer or node's output")
        return None


class Reader:
    """`body` is the main graph. Its inputs include those that have a default among the `constants`."""

    def __init__(self, model: Any, weights: Weights) -> None:
        self.constants: dict[int, Array] = {}
        self._weights, self._numbers, self._refused = weights, count(), dict[str, None]()
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._sizes: dict[tuple[str, str, str], int] = {}
        opset = _opset_of(model.opset_import, None)
        if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
            raise ValueError(
                f"it has opset {opset}, but only {OLDEST_OPSET} to {NEWEST_OPSET} can be run; "
                "convert it with onnx.version_converter"
            )
        if self._functions and self._size(model.graph.node, 0) > MOST_NODES:
            raise ValueError(f"with its functions inlined it has more than {MOST_NODES:,} nodes")
        self.body = self._body(model.graph, Scope({}, None, opset, {}, 0))
        if self._refused:
            raise ValueError(f"these operators cannot be run: {'; '.join(sorted(self._refused))}")

    def _size(self, nodes: Iterable[Any], level: int) -> int:
        _check_level(level)
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self._size(self._functions[key].node, level + 1)
            total += 1 + self._sizes.get(key, 0)
            total += sum(self._size(each.g.node, level + 1) for each in node.attribute if each.HasField("g"))
        return total

    def _define(self, scope: Scope, name: str) -> int:
        if name in scope.names:
            raise ValueError(f"its graph defines {name!r} twice")
        number = scope.names[name] = next(self._numbers)
        return number

    def _body(self, graph: Any, outer: Scope) -> Body:
        scope = outer._replace(names={}, outer=outer if outer.names else outer.outer, level=outer.level + 1)
        inputs = {info.name: self._define(scope, info.name) for info in graph.input}
        given = [(each.name, self._weights.read(each)) for each in graph.initializer]
        given += [(each.values.name, self._weights.read_sparse(each)) for each in graph.sparse_initializer]
        for name, array in given:
            self.constants[inputs[name] if name in inputs else self._define(scope, name)] = array
        nodes, outputs = self._nodes(graph.node, scope), [next(self._numbers) for _ in graph.output]
        for info, output in zip(graph.output, outputs, strict=True):
            if (source := scope.find(info.name, "an output")) is None:
                raise ValueError("an output of its graph has no name")
            nodes.append(handover(source, output, info.name))
        own = [tensor for tensor in inputs.values() if not outer.level or tensor not in self.constants]
        return Body(own, needed_for(outputs, in_order(nodes)), outputs, [*map(declared, graph.output)])

    def _nodes(self, protos: Any, scope: Scope) -> list[Node]:
        _check_level(scope.level)
        made = [[self._define(scope, name) if name else None for name in proto.output] for proto in protos]
        nodes: list[Node] = []
        for proto, outputs in zip(protos, made, strict=True):
            op, domain, name = proto.op_type, proto.domain, proto.name or next(filter(None, proto.output), "")
            inputs = [scope.find(each, f"{op} node {name!r}") for each in proto.input]
            if self._functions and (function := self._functions.get((domain, op, proto.overload))):
                nodes += self._inlined(function, name, inputs, outputs, self._given(proto, scope), scope)
                continue
            if domain == contrib.DOMAIN and op in contrib.DEFINITIONS:
                present = [tensor is not None for tensor in inputs]
                function = contrib.function_of(op, name, present, self._given(proto, scope))
                nodes += self._inlined(function, name, inputs, outputs, {}, scope)
                continue
            signature = signature_of(op, scope.opset) if scope.opset and domain in ("", "ai.onnx") else None
            if signature is None:
                self._refused[f"{domain}.{op}" if domain else f"{op} (not in opset {scope.opset})"] = None
                continue
            given = self._given(proto, scope)
            _check_node(f"{op} node {name!r}", signature, inputs, outputs, given)
            if signature.function is not None:
                defaults = {k: onnx.helper.make_attribute(k, v) for k, v in signature.defaults.items()}
                nodes += self._inlined(signature.function, name, inputs, outputs, defaults | given, scope)
                continue
            attributes = signature.defaults | {key: self._value(each, scope) for key, each in given.items()}
            if op == "Constant":
                self._constant(name, outputs[0], attributes)
                continue
            nodes.append(Node(op, signature.version, name, inputs, outputs, attributes))
            if reason := why_not(nodes[-1]):
                self._refused[reason] = None
        return nodes

    def _constant(self, name: str, output: int | None, attributes: dict[str, Any]) -> None:
        if len(attributes) != 1:
            raise ValueError(f"Constant node {name!r} must have one value, got {sorted(attributes)}")
        ((key, value),) = attributes.items()
        if output is not None:
            self.constants[output] = np.asarray(value, _CONSTANT_TYPES.get(key[6:].rstrip("s")))

    def _given(self, proto: Any, scope: Scope) -> dict[str, Any]:
        """The messages of a node's attributes."""
        given = {}
        for each in proto.attribute:
            own = scope.attributes.get(each.ref_attr_name) if each.ref_attr_name else each
            if own is not None and not each.name.startswith("__"):
                given[each.name] = own
        return given

    def _value(self, attribute: Any, scope: Scope) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self._weights.read(attribute.t)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return self._weights.read_sparse(attribute.sparse_tensor)
        if attribute.type == AttributeProto.TYPE_PROTO:
            return _spelled(attribute.tp)[0]
        return (
            self._body(attribute.g, scope)
            if attribute.type == AttributeProto.GRAPH
            else _plain_value(attribute)
        )

    def _inlined(
        self,
        function: Any,
        name: str,
        inputs: list[int | None],
        outputs: list[int | None],
        given: dict[str, Any],
        outer: Scope,
    ) -> list[Node]:
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ValueError(f"node {name!r} has more inputs or outputs than its function {function.name!r}")
        names = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {each.name: each for each in function.attribute_proto} | given
        scope = Scope(names, None, _opset_of(function.opset_import, outer.opset), attributes, outer.level + 1)
        nodes = self._nodes(function.node, scope)
        for own, output in zip(function.output, outputs, strict=False):
            if (source := scope.find(own, f"function {function.name!r}")) is None:
                raise ValueError(
                    f"function {function.name!r} returns {own!r}, which node {name!r} leaves out"
                )
            nodes.append(Node("Identity", 1, name, [source], [output], {}))
        return nodes


def _check_level(level: int) -> None:
    if level > MOST_LEVELS:
        raise ValueError(
            f"its functions call themselves, or they and its bodies nest more than {MOST_LEVELS} deep"
        )


def _check_node(
    title: str,
    signature: Signature,
    inputs: list[int | None],
    outputs: list[int | None],
    given: dict[str, Any],
) -> None:
    if len(inputs) not in signature.inputs or len(outputs) not in signature.outputs:
        raise ValueError(f"{title} cannot have {len(inputs)} inputs and {len(outputs)} outputs")
    for i in signature.required_inputs:
        if i < len(inputs) and inputs[i] is None:
            raise ValueError(f"{title} lacks its input {i}")
    for key, attribute in given.items():
        if signature.types.get(key) != attribute.type:
            fault = "of the wrong type" if key in signature.types else "that it does not have in this opset"
            raise ValueError(f"{title} has an attribute {key!r} {fault}")
    for key in signature.required - given.keys():
        raise ValueError(f"{title} lacks the attribute {key!r}")
