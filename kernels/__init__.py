"""The per-step arithmetic, as functions that return their new state.

`generic` defines each of them. Where the compiled form was built it is used, unless the
environment variable `RLBUS_KERNELS` is `generic`. These names are internal to rlbus.
"""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING

from rlbus.kernels import generic


def _module_name() -> str:
    wanted, compiled = os.environ.get("RLBUS_KERNELS", ""), f"{__name__}._compiled"
    if wanted not in ("", "generic", "compiled"):
        raise ValueError(f"RLBUS_KERNELS must be 'generic' or 'compiled', found {wanted!r}")
    is_built = importlib.util.find_spec(compiled) is not None
    if wanted == "compiled" and not is_built:
        raise ImportError(
            "RLBUS_KERNELS is 'compiled', but rlbus was installed with no C compiler at hand; "
            "install one and Python's headers, then install rlbus again"
        )
    return compiled if is_built and wanted != "generic" else generic.__name__


if TYPE_CHECKING:
    from rlbus.kernels import _compiled as _form
else:
    _form = importlib.import_module(_module_name())

advance_episodes = _form.advance_episodes
advance_slots = _form.advance_slots
all_set = _form.all_set
any_equal = _form.any_equal
any_set = _form.any_set
are_columns = _form.are_columns
clear_rows = _form.clear_rows
count_transitions = _form.count_transitions
estimate_advantages = _form.estimate_advantages
gather_frames = _form.gather_frames
in_range = _form.in_range
is_increasing = _form.is_increasing
normalize = _form.normalize
push_frame = _form.push_frame
scale_rewards = _form.scale_rewards
update_moments = _form.update_moments


def describe() -> str:
    """Name the form in use: `generic`, or `compiled` with its instruction set."""
    return "generic" if _form is generic else f"compiled ({_form.level()})"
