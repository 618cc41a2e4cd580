"""Where the tuning database lies."""

import os
import sys

#: The version of the database's layout. It is in the file's name too, so that releases can coexist.
FORMAT = 1


def database_path() -> str:
    """In ``FASTCONV_CACHE_DIR``, or else in the user's cache folder. Neither needs to exist."""
    folder = os.environ.get("FASTCONV_CACHE_DIR")
    if not folder:
        root = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
        if not os.path.isabs(root):
            root = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        folder = f"{root}{os.sep}fastconv"
    return os.path.join(os.path.expanduser(folder), f"tuning-v{FORMAT}.sqlite")
