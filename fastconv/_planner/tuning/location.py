"""Where the tuning database lies."""

import os
import sys
from functools import lru_cache

#: The version of the database's layout. It is in the file's name too, so that releases can coexist.
FORMAT = 1


def database_path() -> str:
    """In ``FASTCONV_CACHE_DIR``, or else in the user's cache folder. Neither needs to exist."""
    get = os.environ.get
    if folder := get("FASTCONV_CACHE_DIR"):
        return _path_in(folder, None)
    root = get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    if not root or not os.path.isabs(root):
        root = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return _path_in(f"{root}{os.sep}fastconv", get("HOME"))


@lru_cache(maxsize=4)
def _path_in(folder: str, home: str | None) -> str:
    """Every new plan asks. `home` only tells apart the meanings of "~"."""
    return os.path.join(os.path.expanduser(folder), f"tuning-v{FORMAT}.sqlite")
