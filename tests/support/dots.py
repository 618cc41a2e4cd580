"""Fixtures that run a test on each dot product."""

import pytest

import fastconv as fc
from fastconv._core import settings
from fastconv._core.machine import available_dots, isa_choices, this_machine


def runnable_dots(isa):
    """AMX's own, only once the operating system has allowed them."""
    has_tiles = "amx" in isa_choices() and this_machine("amx").setting == "amx"
    return [dot for dot in available_dots(isa) if dot.family != "amx" or not dot.steps or has_tiles]


def _dots(*terms):
    found = [dot for isa in fc.available_isas() for dot in runnable_dots(isa) if dot.terms in terms]
    return {"params": found, "ids": [f"{dot.isa}-{dot.name}" for dot in found]}


def _only(dot, monkeypatch):
    """A workspace limit of its own, far too large to bind, keeps each dot product's plans apart."""
    known = available_dots(dot.isa)
    dots = (dot._replace(steps=dot.steps or 1), *(other for other in known if other.name == "int16"))
    monkeypatch.setattr(settings, "this_machine", lambda isa: this_machine(isa)._replace(dots=dots))
    with fc.config_context(isa=dot.isa, workspace_limit=(1 << 50) + known.index(dot)):
        yield dot


@pytest.fixture(**_dots("uint8", "int8", "int16"))
def dot(request, monkeypatch):
    """Runs a test on every integer dot product that this machine has, not only the best."""
    yield from _only(request.param, monkeypatch)


@pytest.fixture(**_dots("bfloat16"))
def bfloat16_dot(request, monkeypatch):
    """The same for bfloat16. One of them is emulated, so that every machine has it."""
    yield from _only(request.param, monkeypatch)
