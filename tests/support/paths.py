import os
from pathlib import Path


def with_support():
    """Return a PYTHONPATH on which another process finds `support` too."""
    return os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
