"""Reads a convolution's sizes in the notation of oneDNN's benchdnn, such as ``mb1ic64ih56oc64kh3ph1``."""

import re
from typing import Any, NamedTuple

from fastconv._core.problem import ConvProblem

_FIELD = re.compile(r"([a-z]*)(\d*)", re.ASCII | re.IGNORECASE)
_KEYS = ("g", "mb", "ic", "oc", *(part + axis for part in "iokspd" for axis in "dhw"))
_MOST_DIGITS = 12
#: Each starts with n, as a name does.
_MEMORY_ORDER = re.compile(r"n(c(d?h)?w|(d?h)?wc)(?![a-z])", re.IGNORECASE)


class NotationError(ValueError):
    """A mistake in the characters from `start` to `end` of some text."""

    def __init__(self, message: str, start: int, end: int) -> None:
        super().__init__(message)
        self.start, self.end = start, end

    def moved(self, offset: int) -> "NotationError":
        return NotationError(str(self), self.start + offset, self.end + offset)

    def pointing_at(self, text: str) -> str:
        line = "".join(character if character.isprintable() else " " for character in text)
        return f"{self}\n    {line}\n    {' ' * self.start}{'^' * max(1, self.end - self.start)}"


class _Field(NamedTuple):
    value: int
    start: int
    end: int

    def error(self, message: str) -> NotationError:
        return NotationError(message, self.start, self.end)


class _Axis(NamedTuple):
    size: int = 1
    output: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0


def read_descriptor(text: str, transposed: bool = False) -> tuple[ConvProblem, str]:
    """The problem that `text` describes, and its name. Raises `NotationError`."""
    fields, name = _fields(text)
    for key in ("ic", "oc"):
        if key not in fields:
            meaning = "input" if key == "ic" else "output"
            raise NotationError(f"{key}, the {meaning} channels, is missing", 0, len(text))
        if "g" in fields and fields[key].value % fields["g"].value:
            raise fields[key].error(
                f"{key} counts all groups' channels, so g{fields['g'].value} must divide it"
            )
    depth, height, width = (_axis(fields, letter, transposed) for letter in "dhw")
    if depth and (height is None) != (width is None):
        raise fields["id"].error("a 3-D problem needs both ih and iw, or neither for a cube")
    last = width or height or depth
    if last is None:
        raise NotationError("an input size is missing: iw for 1-D, ih for 2-D, id for 3-D", 0, len(text))
    axes: Any = zip(depth or _Axis(), height or depth or _Axis(), last, strict=True)
    counts = {"g": 1, "mb": 2} | {key: field.value for key, field in fields.items()}
    kind = "transposed" if transposed else "forward"
    problem = ConvProblem(kind, counts["mb"], counts["ic"], counts["oc"], *axes)
    return problem._replace(groups=counts["g"]), name


def _fields(text: str) -> tuple[dict[str, _Field], str]:
    fields: dict[str, _Field] = {}
    at = 0
    while at < len(text) and text[at] not in "nN":
        if text[at] == "_":
            at += 1
            continue
        found = _FIELD.match(text, at)
        assert found is not None
        key, digits = found[1].lower(), found[2]
        field = _Field(int(digits[:_MOST_DIGITS] or 0), at, found.end())
        if not key:
            raise field.error(f"expected a key such as mb, ic or kh, got {digits or text[at]!r}")
        if key not in _KEYS:
            raise NotationError(f"unknown key {found[1]!r}; the keys are {' '.join(_KEYS)}", at, found.end(1))
        if not digits:
            raise field.error(f"{key} must be followed by a whole number that is not negative")
        if key in fields:
            raise field.error(f"{key} is given twice")
        if len(digits) > _MOST_DIGITS:
            raise field.error(f"{key} is too large")
        if field.value == 0 and key[0] not in "pd":
            raise field.error(f"{key} must be at least 1")
        fields[key], at = field, field.end
    return fields, _name(text, at)


def _name(text: str, at: int) -> str:
    """What follows the n at `at`. Its quotes are optional, since a shell removes them."""
    if order := _MEMORY_ORDER.match(text, at):
        message = "a memory order is a word of its own before the descriptor: nchw or nhwc, for any rank"
        raise NotationError(message, *order.span())
    if (quoted := re.match(r'"[^"]*"_*', text[at + 1 :])) and (end := at + 1 + quoted.end()) < len(text):
        raise NotationError("the name must come last", end, len(text))
    return text[at + 1 :].replace('"', "")


def _axis(fields: dict[str, _Field], letter: str, transposed: bool) -> _Axis | None:
    given = {part: fields[part + letter] for part in "iokspd" if part + letter in fields}
    values = {"s": 1, "p": 0, "d": 0} | {part: field.value for part, field in given.items()}
    if values == {"s": 1, "p": 0, "d": 0}:
        return None
    for part, meaning in (("i", "input size"), ("k", "kernel size")):
        if part not in given:
            raise next(iter(given.values())).error(f"this axis lacks {part}{letter}, its {meaning}")
    size, stride, pad = values["i"], values["s"], values["p"]
    span = (values["k"] - 1) * (values["d"] + 1) + 1
    if "o" in given:
        output = values["o"]
        fine, coarse = (output, size) if transposed else (size, output)
        if "p" not in given:
            pad = max(0, (coarse - 1) * stride + span - fine) // 2
        unread = fine + pad - (coarse - 1) * stride - span
        too_many = max(stride, values["d"] + 1) if transposed else stride
        if coarse > 1 and unread >= too_many and (span > 1 or not transposed):
            wrong = "more" if transposed else "fewer"
            raise given["o"].error(f"o{letter} is {wrong} outputs than this input, stride and padding give")
    else:
        output = (size - 1) * stride + span - 2 * pad if transposed else (size + 2 * pad - span) // stride + 1
        if output < 1 and transposed:
            raise given["p"].error(f"p{letter} trims away the whole result")
        if output < 1:
            raise given["k"].error(
                f"the kernel spans {span} cells, more than the padded input's {size + 2 * pad}"
            )
    return _Axis(size, output, values["k"], stride, values["d"] + 1, pad)
