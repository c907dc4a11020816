"""For running one of inhw's own modules in another process."""

import os
import sys


def environment() -> dict[str, str]:
    """A package's launcher adds to sys.path. Run the process in /, since -m adds its working directory too."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
