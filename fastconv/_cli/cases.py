"""Reads problems from the command line and from list files."""

import codecs
import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import product, starmap
from typing import Any, NamedTuple

from fastconv._core.cells import CELLS
from fastconv._core.descriptor import NotationError, read_descriptor
from fastconv._core.problem import PADDING_MODES, ConvProblem, Order
from fastconv._core.rnn import RnnProblem, parse_rnn_problem

#: The convolution passes that each choice of ``--pass`` stands for.
PASSES = {
    "forward": ("forward",),
    "transposed": ("transposed",),
    "backward_data": ("backward_data",),
    "backward_weights": ("backward_weights",),
    "backward": ("backward_data", "backward_weights"),
    "all": ("forward", "backward_data", "backward_weights"),
}
DTYPES = ("float32", "float64")
_ORDERS = {str(order): order for order in starmap(Order, product((True, False), repeat=2))}
#: What each word before a descriptor sets.
_WORDS: dict[str, tuple[str, Any]] = {
    **{word: ("passes", passes) for word, passes in PASSES.items()},
    **{word: ("dtype", word) for word in DTYPES},
    **{word: ("orders", (order, order)) for word, order in _ORDERS.items()},
    **{f"{x}:{y}": ("orders", (_ORDERS[x], _ORDERS[y])) for x, y in product(_ORDERS, repeat=2)},
    **{word: ("mode", word) for word in PADDING_MODES},
    **{word: ("cell", word) for word in CELLS},
    "rnn": ("passes", ("forward",)),
    "rnn_backward": ("passes", ("backward_data",)),
    "prepared": ("prepared", True),
    "plain": ("prepared", False),
    "exact": ("exact", True),
}
_WORDS_AFTER_RNN = ("reverse", "concat", "sum", "peephole", "ragged", "attention")
_TOKEN = re.compile(r'#.*|(?:"[^"]*"|[^\s#])+')
_LOG_PREFIX = "DEBUG:fastconv:"

Token = re.Match[str]


class Case(NamedTuple):
    """One pass to run. A gradient's problem is the forward convolution that it is the gradient of."""

    pass_name: str
    problem: ConvProblem | RnnProblem
    name: str


class Terms(NamedTuple):
    """What a descriptor does not say. Options set them, and words before a descriptor override those."""

    passes: tuple[str, ...] = ("forward",)
    dtype: str = "float32"
    orders: tuple[Order, Order] = (Order(True), Order(True))
    prepared: bool = True
    mode: str = "zeros"
    exact: bool = False
    cell: str | None = None


def terms_of(words: Sequence[str]) -> Terms:
    return Terms()._replace(**dict(_WORDS[word] for word in words))


def read_arguments(arguments: Sequence[str], terms: Terms) -> list[Case]:
    """The cases in descriptors and their words, and in any argument that is a list file's path."""
    cases, line = [], ""
    for argument in arguments:
        if _is_path(argument):
            cases += read_line(line, terms) + read_file(argument, terms)
            line = ""
        elif "#" in argument:
            cases += read_line(f"{line} {argument}".lstrip(), terms)
            line = ""
        else:
            line = f"{line} {argument}".lstrip()
    return cases + read_line(line, terms)


def _is_path(argument: str) -> bool:
    if argument.lower() in _WORDS or argument.lower() in _WORDS_AFTER_RNN:
        return False
    return argument == "-" or os.path.exists(argument) or bool(re.fullmatch(r"\S*\.(txt|lst|log)", argument))


def read_file(path: str, terms: Terms) -> list[Case]:
    """The cases of a list file; "-" is standard input."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read()
        else:
            with open(path, "rb") as file:
                data = file.read()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only names and comments hold more than ASCII, so another encoding changes no problem.
    text = data.decode("utf-16" if is_utf16 else "utf-8", "replace")
    lines = re.split(r"\r\n|\r|\n", re.sub("[\ufeff\x1a]", "", text))
    cases = [
        case for i, line in enumerate(lines) for case in read_line(line, terms, f"{path}, line {i + 1}: ")
    ]
    if not cases:
        raise ValueError(f"{path} lists no problem")
    return cases


def read_line(line: str, terms: Terms, where: str = "") -> list[Case]:
    line = line.removeprefix(_LOG_PREFIX)
    try:
        return list(_cases([token for token in _TOKEN.finditer(line) if token[0][0] != "#"], terms))
    except NotationError as error:
        raise ValueError(where + error.pointing_at(line)) from None


def _cases(tokens: list[Token], defaults: Terms) -> Iterator[Case]:
    while tokens:
        terms = defaults
        while (token := tokens.pop(0))[0].lower() in _WORDS:
            field, value = _WORDS[token[0].lower()]
            terms = terms._replace(**{field: value})
            if not tokens:
                raise NotationError(f"{token[0]!r} must be followed by a descriptor", *token.span())
        if not any(map(str.isdigit, token[0])) or re.match(r"-|b?float|u?int", token[0].lower()):
            known = " ".join(word for word in _WORDS if ":" not in word)
            message = (
                f"{token[0]!r} is neither a descriptor such as mb1ic64ih56oc64kh3ph1 nor one of: {known}"
            )
            raise NotationError(message, *token.span())
        if terms.cell is None:
            yield from _convolutions(token, terms)
            continue
        own = [token]
        while tokens and tokens[0][0].lower() in _WORDS_AFTER_RNN:
            own.append(tokens.pop(0))
        yield from _recurrences(own, terms)


def _convolutions(token: Token, terms: Terms) -> Iterator[Case]:
    for pass_name in terms.passes:
        try:
            problem, name = read_descriptor(token[0], pass_name == "transposed")
        except NotationError as error:
            if "slc" in token[0].lower():
                raise NotationError(f"a cell must come first: {', '.join(CELLS)}", *token.span()) from None
            raise error.moved(token.start()) from None
        x_order, y_order = terms.orders
        prepared = terms.prepared and pass_name == problem.kind
        problem = problem._replace(mode=terms.mode, dtype=terms.dtype, x_order=x_order, y_order=y_order)
        yield Case(pass_name, problem._replace(prepared=prepared, exact=terms.exact), name or token[0])


def _recurrences(tokens: list[Token], terms: Terms) -> Iterator[Case]:
    text, span = (
        " ".join([str(terms.cell), *(token[0] for token in tokens)]),
        (tokens[0].start(), tokens[-1].end()),
    )
    if "transposed" in terms.passes:
        raise NotationError("a recurrent layer has no transposed pass", *span)
    try:
        problem = parse_rnn_problem(f"rnn {terms.dtype} {text.lower()}")
    except ValueError as error:
        raise NotationError(str(error), *span) from None
    for backward in dict.fromkeys(name != "forward" for name in terms.passes):
        pass_name = "backward" if backward else "forward"
        yield Case(pass_name, problem._replace(backward=backward), text)
