"""The returns that an environment reports itself, in `info["episode"]`."""

from typing import NamedTuple

import numpy as np
from attrs import define, field
from numpy.typing import NDArray

from rlbus.events.episodes.ledger import Ledger
from rlbus.events.types.info_columns import info_columns
from rlbus.events.types.step import EnvStep
from rlbus.utils import arrays
from rlbus.utils.types import Flags, Info, Slots, State

_OUTSIDE = (
    'this environment reports some of its episodes in info["episode"], and ends others with no '
    "report, so their returns are unknown; put Monitor or RecordEpisodeStatistics outside every "
    "wrapper that ends episodes, other than one that ends them on a lost life"
)

Reports = tuple[Flags, NDArray[np.float64], NDArray[np.float64]]
"""Which rows have a report, and its return and length. A length that is not given is infinite."""


class Verdict(NamedTuple):
    """What some endings are, a row each, if not all are episodes with a known return."""

    is_life: Flags
    is_unknown: Flags
    error: ValueError | None


@define
class Reporter:
    """What an environment's reports have shown.

    Attributes:
        slots: Those that have reported.
        lost_lives: Those whose open episode has had a termination with no report.
        differs: Whether a report's return was not the sum of the rewards that were seen.
    """

    slots: set[int] = field(factory=set, converter=set)
    lost_lives: set[int] = field(factory=set, converter=set)
    differs: bool = False

    def judge(
        self, event: EnvStep, rows: Slots, ledger: Ledger, expects: bool | None
    ) -> Verdict | None:
        """Put the reported returns of these ending rows into the ledger."""
        if expects is False or event.agent_ids is not None:
            return None
        reports = reports_in(event.info, rows, len(event.first))
        if not (reports or expects or self.slots):
            return None
        slots = rows if event.slots is None else event.slots[rows]
        given, returns, lengths = reports or (np.zeros(len(rows), bool), *np.zeros((2, len(rows))))
        # A shorter one began later, as after a restore that left the reporting wrapper new.
        is_whole = given & (lengths >= ledger.lengths(slots))
        sums = ledger.returns[slots]
        self.differs |= not np.allclose(returns[is_whole], sums[is_whole], 1e-3, 1e-3, True)
        ledger.returns[slots[is_whole]] = returns[is_whole]
        reports_at_all = np.array([expects or slot in self.slots for slot in slots.tolist()], bool)
        is_life = reports_at_all & ~given & ~event.truncated[rows]
        had_lives = np.array([slot in self.lost_lives for slot in slots.tolist()], bool)
        self.slots.update(slots[given].tolist())
        self.forget(slots)
        self.lost_lives.update(slots[is_life].tolist())
        were_no_lives = had_lives & given & ~is_whole
        is_unknown = were_no_lives | (~is_whole & ~is_life & self.differs)
        return Verdict(is_life, is_unknown, ValueError(_OUTSIDE) if were_no_lives.any() else None)

    def forget(self, slots: Slots) -> None:
        """These slots' episodes are over."""
        if self.lost_lives:
            self.lost_lives.difference_update(slots.tolist())

    def state_dict(self) -> State:
        slots, lost_lives = sorted(self.slots), sorted(self.lost_lives)
        return {"slots": slots, "lost_lives": lost_lives, "differs": self.differs}


def reports_in(info: Info, rows: Slots, count: int) -> Reports | None:
    """Read what `Monitor` or `RecordEpisodeStatistics` says of these rows, of `count` in all."""
    if not info:
        return None
    if not isinstance(info, dict):
        info, rows, count = [info[row] for row in rows], np.arange(len(rows)), len(rows)
    elif "episode" not in info and "final_info" not in info:
        return None
    found = info_columns(info, ("episode/r", "episode/l"), count, strict=False)
    if "episode/r" not in found:
        return None
    returns, given = found["episode/r"]
    lengths = found["episode/l"].values if "episode/l" in found else np.full(count, np.inf)
    returns, lengths = (
        one[rows].astype(float) for one in arrays.to_host_together(returns, lengths)
    )
    return np.ones(len(rows), bool) if given is None else given[rows], returns, lengths
