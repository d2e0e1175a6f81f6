"""Values that change with the step count."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import pairwise

from attrs import Attribute, field, frozen

from rlbus.utils.aliases import also_takes


class Schedule(ABC):
    """A function of time, read as `schedule(t)` or `schedule.value(t)`."""

    @abstractmethod
    def value(self, t: float) -> float:
        """Return the value at time `t`."""

    def __call__(self, t: float) -> float:
        return self.value(t)


def _positive(schedule: Schedule, attribute: "Attribute[float]", value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{attribute.name} must be a positive number, found {value!r}")


@also_takes(framework=None)
@frozen
class ConstantSchedule(Schedule):
    """Always `value`."""

    _value: float

    def value(self, t: float) -> float:
        return self._value


@also_takes(framework=None)
@frozen
class PolynomialSchedule(Schedule):
    """Goes from `initial_p` to `final_p` as `(1 - t / schedule_timesteps) ** power`, then holds."""

    schedule_timesteps: float = field(validator=_positive)
    final_p: float
    initial_p: float = 1.0
    power: float = field(default=2.0, validator=_positive)

    def value(self, t: float) -> float:
        left = 1 - min(t, self.schedule_timesteps) / self.schedule_timesteps
        return float(self.final_p + (self.initial_p - self.final_p) * left**self.power)


@also_takes(framework=None)
@frozen
class LinearSchedule(PolynomialSchedule):
    """Goes in a straight line from `initial_p` to `final_p`, then holds.

    >>> schedule = LinearSchedule(100, final_p=0.0)
    >>> schedule(25), schedule(500)
    (0.75, 0.0)
    """

    power: float = field(default=1.0, init=False, repr=False)


@also_takes(framework=None)
@frozen
class ExponentialSchedule(Schedule):
    """Starts at `initial_p`, and shrinks by `decay_rate` every `schedule_timesteps`, for ever."""

    schedule_timesteps: float = field(validator=_positive)
    initial_p: float = 1.0
    decay_rate: float = field(default=0.1, validator=_positive)

    def value(self, t: float) -> float:
        return float(self.initial_p * self.decay_rate ** (t / self.schedule_timesteps))


def _linear(left: float, right: float, fraction: float) -> float:
    return left + fraction * (right - left)


def _endpoints(given: Iterable[Iterable[float]]) -> tuple[tuple[float, float], ...]:
    points = tuple((t, value) for t, value in given)
    if not points or not all(left[0] <= right[0] for left, right in pairwise(points)):
        raise ValueError(f"endpoints must be (t, value) pairs in order of t, found {points}")
    return points


@also_takes(framework=None)
@frozen
class PiecewiseSchedule(Schedule):
    """Interpolates between `(t, value)` endpoints. A repeated `t` makes a jump.

    Before the first and from the last on, it gives `outside_value`, or else that endpoint's value.
    """

    endpoints: tuple[tuple[float, float], ...] = field(converter=_endpoints)
    interpolation: Callable[[float, float, float], float] = _linear
    outside_value: float | None = None

    def value(self, t: float) -> float:
        after = bisect.bisect_right(self.endpoints, t, key=lambda point: point[0])
        if 0 < after < len(self.endpoints):
            (start, left), (end, right) = self.endpoints[after - 1 : after + 1]
            return self.interpolation(left, right, (t - start) / (end - start))
        if self.outside_value is not None:
            return self.outside_value
        return self.endpoints[-1 if after else 0][1]
