from rlbus.kernels.generic import advance_episodes as advance_episodes
from rlbus.kernels.generic import advance_slots as advance_slots
from rlbus.kernels.generic import all_set as all_set
from rlbus.kernels.generic import any_equal as any_equal
from rlbus.kernels.generic import any_set as any_set
from rlbus.kernels.generic import are_columns as are_columns
from rlbus.kernels.generic import clear_rows as clear_rows
from rlbus.kernels.generic import count_transitions as count_transitions
from rlbus.kernels.generic import estimate_advantages as estimate_advantages
from rlbus.kernels.generic import gather_frames as gather_frames
from rlbus.kernels.generic import in_range as in_range
from rlbus.kernels.generic import is_increasing as is_increasing
from rlbus.kernels.generic import normalize as normalize
from rlbus.kernels.generic import push_frame as push_frame
from rlbus.kernels.generic import scale_rewards as scale_rewards
from rlbus.kernels.generic import update_moments as update_moments

def levels() -> tuple[str, ...]: ...
def level() -> str: ...
def use_level(name: str, /) -> None: ...
