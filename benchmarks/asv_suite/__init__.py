"""The asv suite: time and peak memory of fastconv alone, on some of the race's cases."""

import sys
from pathlib import Path

# asv imports this folder as a top-level package. Appending leaves the installed fastconv first.
sys.path.append(str(Path(__file__).parents[2]))
