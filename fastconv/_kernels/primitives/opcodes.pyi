from collections.abc import Mapping

class Opcode:
    __members__: Mapping[str, int]
