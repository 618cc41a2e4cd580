from enum import IntEnum
from typing import Any

FENCE: int

class Overlap(IntEnum):
    NEVER = 0
    IF_SAME = 1
    ALWAYS = 2

class Source(IntEnum):
    CONSTANT = -1
    ARENA = -2

class Program:
    def __init__(self, listing: object) -> None: ...
    def __call__(self, *inputs: object) -> Any: ...
