"""Lists the configs around a default."""

from collections.abc import Iterable, Iterator
from itertools import combinations, product
from typing import Any, TypeVar

C = TypeVar("C")


def neighbours(default: C, **values: Iterable[int]) -> Iterator[C]:
    """Configs that differ from `default` in one field, then in two.

    A field takes the `values` given for it, or else half and twice its own.
    """
    record: Any = default
    others = {
        name: [v for v in dict.fromkeys(values.get(name, (max(1, own // 2), own * 2))) if v != own]
        for name, own in record._asdict().items()
    }
    for count in (1, 2):
        for names in combinations(others, count):
            for changed in product(*(others[name] for name in names)):
                yield record._replace(**dict(zip(names, changed, strict=True)))
