"""Connectors for the learner. They add columns to a time-major `(T, slots, ...)` batch.

A row with `first` set is not a transition: it enters no sum or statistic, and its advantage and
return are 0.
"""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import check_size
from rlbus.connectors.spaces.layout import to_numpy
from rlbus.events import PostprocessTrajectory
from rlbus.utils.checks import check_count, check_flag, check_number
from rlbus.utils.trees import leaves, map_leaves

_FLAGS = ("terminated", "truncated", "first")


class _OnTrajectories(Connector):
    needs_spaces: ClassVar[bool] = False

    def _columns(self, event: PostprocessTrajectory, *numbers: str) -> list[NDArray[Any]]:
        """Return the named columns, then `terminated`, `first` and whether the next row follows."""
        batch, names = event.postprocessed_batch, (*numbers, *_FLAGS)
        if missing := [name for name in names if name not in batch]:
            raise ConnectorError(
                f"{self.name}: expected the columns {missing}, found {list(batch)}"
            )
        columns = {name: to_numpy(batch[name]) for name in names}
        shape = columns[names[0]].shape
        for name, column in columns.items():
            if len(shape) != 2 or column.shape != shape or column.dtype.kind not in "fiub":
                wanted = shape if len(shape) == 2 else "(T, slots)"
                raise ConnectorError(
                    f"{self.name}: expected {name} to be numbers of shape {wanted}, "
                    f"found {column.dtype} of shape {column.shape}"
                )
        terminated, truncated, first = (columns[name].astype(bool, copy=False) for name in _FLAGS)
        goes_on = ~(terminated | truncated | first)
        goes_on[:-1] &= ~first[1:]
        goes_on[-1:] = False
        return [*(columns[name] for name in numbers), terminated, first, goes_on]

    def _discounted(self, terms: Any, decay: float, goes_on: Any, what: str) -> Any:
        """Turn float64 `terms` into their discounted sums to each episode's end, in place."""
        if not np.isfinite(terms.sum()):
            step, slot = np.argwhere(~np.isfinite(terms))[0]
            raise ConnectorError(
                f"{self.name}: expected finite {what}, found {terms[step, slot]} at step {step} "
                f"of slot {slot}"
            )
        weights = goes_on * decay
        later = np.zeros(terms.shape[1])
        for row, weight in zip(terms[::-1], weights[::-1], strict=True):
            weight *= later
            row += weight
            later = row
        return terms


@stock
class GeneralAdvantageEstimation(_OnTrajectories):
    """Adds float32 `advantages` and `value_targets`.

    `next_values` bootstraps after truncation and at the end of the batch, not after termination.
    `standardize` gives the advantages of the transitions mean 0 and deviation 1 (ddof 0).
    """

    def __init__(self, gamma: float, lambda_: float, standardize: bool = True) -> None:
        self.gamma = check_number(
            f"{self.name}: gamma", gamma, at_least=0, at_most=1, error=ConnectorError
        )
        self.lambda_ = check_number(
            f"{self.name}: lambda_", lambda_, at_least=0, at_most=1, error=ConnectorError
        )
        self.standardize = check_flag(
            f"{self.name}: standardize", standardize, error=ConnectorError
        )

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        columns = self._columns(event, "rewards", "values", "next_values")
        rewards, values, next_values, terminated, first, goes_on = columns
        values = values.astype(np.float64)
        deltas = next_values.astype(np.float64)
        deltas[terminated] = 0.0  # not a product, since an unused value may be NaN
        deltas *= self.gamma
        deltas += rewards
        deltas -= values
        deltas[first] = 0.0
        decay = self.gamma * self.lambda_
        advantages = self._discounted(deltas, decay, goes_on, "rewards and values")
        values += advantages
        count = first.size - np.count_nonzero(first)
        if self.standardize and count:
            advantages -= advantages.sum() / count
            advantages[first] = 0.0
            deviation = np.sqrt(np.einsum("ij,ij", advantages, advantages) / count)
            advantages *= 1 / max(1e-4, deviation)
        event.postprocessed_batch["advantages"] = advantages.astype(np.float32)
        event.postprocessed_batch["value_targets"] = values.astype(np.float32)


@stock
class ReturnsToGo(_OnTrajectories):
    """Adds float32 `returns_to_go`: the discounted rewards to the episode's end or the batch's."""

    def __init__(self, gamma: float) -> None:
        self.gamma = check_number(
            f"{self.name}: gamma", gamma, at_least=0, at_most=1, error=ConnectorError
        )

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        rewards, _, first, goes_on = self._columns(event, "rewards")
        terms = rewards.astype(np.float64)
        terms[first] = 0.0
        returns = self._discounted(terms, self.gamma, goes_on, "rewards")
        event.postprocessed_batch["returns_to_go"] = returns.astype(np.float32)


@stock
class SplitSequences(_OnTrajectories):
    """Adds `sequences`: every `(T, slots, ...)` column as `(rows, max_seq_len, ...)`.

    Rows go by slot and then by time, never span episodes, and are padded on the right with zeros.
    `seq_lens` and `loss_mask` in it say how much of each row is real.
    """

    def __init__(self, max_seq_len: int) -> None:
        self.max_seq_len = check_count(
            f"{self.name}: max_seq_len", max_seq_len, 1, error=ConnectorError
        )
        check_size(self.name, self.max_seq_len)

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        _, first, goes_on = self._columns(event)
        slots, steps = (~first.T).nonzero()
        order = np.arange(len(steps))
        begins = ~goes_on[steps - 1, slots]  # step 0 looks at the last step, which never goes on
        places = (order - np.maximum.accumulate(order * begins)) % self.max_seq_len
        rows = np.cumsum(places == 0) - 1
        seq_lens = np.bincount(rows).astype(np.int32)

        def pad(leaf: Any) -> NDArray[Any]:
            column = to_numpy(leaf)
            padded = np.zeros((len(seq_lens), self.max_seq_len, *column.shape[2:]), column.dtype)
            padded[rows, places] = column[steps, slots]
            return padded

        sequences = {
            name: map_leaves(pad, column)
            for name, column in event.postprocessed_batch.items()
            if name != "sequences"
            and all(tuple(getattr(x, "shape", ())[:2]) == first.shape for x in leaves(column))
        }
        mask = np.arange(self.max_seq_len) < seq_lens[:, None]
        event.postprocessed_batch["sequences"] = {
            **sequences,
            "seq_lens": seq_lens,
            "loss_mask": mask,
        }
