"""gymnax's spaces, which are not gymnasium's."""

import sys
from typing import Any


def as_gymnasium(space: Any) -> Any:
    """Return one of gymnax's spaces as gymnasium's, and anything else as it is."""
    theirs = sys.modules.get("gymnax.environments.spaces")  # whoever made one has imported it
    if theirs is not None and isinstance(space, theirs.Space):
        return theirs.gymnax_space_to_gym_space(space)
    return space
