"""`show_config`."""

import platform
from typing import Any

import numpy as np

from fastconv._core.machine import available_isas, cpu_name, this_machine, usable_cpus
from fastconv._core.settings import get_config
from fastconv._core.version import VERSION
from fastconv._kernels.runtime.team import HAS_OPENMP
from fastconv._planner.target import thread_count
from fastconv._planner.tuning.location import database_path


def facts() -> dict[str, Any]:
    """What `show_config` prints."""
    from importlib import metadata  # takes milliseconds to import

    settings = get_config()
    machine = this_machine(settings["isa"])
    return {
        "fastconv": VERSION,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "scipy": next((found.version for found in metadata.distributions(name="scipy")), None),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_name(),
        "cache_bytes": {"l1": machine.l1, "l2": machine.l2, "l3": machine.l3},
        "available_isas": list(available_isas()),
        "isa": machine.setting,
        "openmp": HAS_OPENMP,
        "usable_cpus": usable_cpus(),
        "workers": thread_count(None),
        "settings": settings,
        "tuning_database": database_path(),
    }


def show_config() -> None:
    """Print the versions, the CPU, the instruction sets, the threads and the settings in force.

    The command ``fastconv info`` prints the same.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.show_config()  # doctest: +ELLIPSIS
    fastconv ...
    """
    for name, value in facts().items():
        if isinstance(value, dict):
            value = [f"{key}={item!r}" for key, item in value.items()]
        print(f"{name.replace('_', ' '):<16} {', '.join(value) if isinstance(value, list) else value}")
