"""The runners' actors: starting, calling, replacing and ending them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import ray

from rlbus.adapters.ray.cluster import check_room, free_resources, needs_of, outcomes
from rlbus.adapters.ray.messages import Failure, Heard, Order, RunnerError
from rlbus.adapters.ray.runner import Description, Recipe, RunnerActor

_START_TIMEOUT = 120.0
_CLOSE_TIMEOUT = 30.0
# With these Ray would restart a runner or repeat a round itself, or let one outlive the driver.
_RESERVED = ("get_if_exists", "lifetime", "max_restarts", "max_task_retries", "name")


class Actors:
    def __init__(
        self,
        size: int,
        options: Mapping[str, Any],
        *,
        timeout: float | None,
        start_timeout: float | None,
        max_restarts: int,
    ) -> None:
        if refused := [key for key in options if key in _RESERVED]:
            raise ValueError(f"runner_options cannot set {refused}: the group manages its actors")
        self._options = {"num_cpus": 1, **options}
        remote: Any = ray.remote(RunnerActor)
        self._factory = remote.options(**self._options)  # Ray checks the options here
        self._timeout, self._start_timeout = timeout, start_timeout
        self._max_restarts = max_restarts
        self._actors: dict[int, Any] = {}
        self._busy: set[int] = set()
        self._recipe: Any = None
        self.restarts = [0] * size
        self.descriptions: list[Description] = []

    def start(self, recipe: Recipe, order: Order) -> None:
        everyone = range(len(self.restarts))
        if self._start_timeout is None:
            check_room(len(everyone), self._options)
        self._recipe = ray.put(recipe)
        found = self._launch(everyone, order, None, ())
        self.descriptions = [found[index] for index in everyone]
        first = self.descriptions[0]
        for index, other in enumerate(self.descriptions):
            if other[:2] != first[:2]:
                raise RunnerError(
                    f"runner {index} must have the spaces of runner 0, {first[:2]}, "
                    f"found {other[:2]}",
                    index,
                )

    def call(self, indices: Iterable[int], method: str, *args: Any) -> Iterator[tuple[int, Any]]:
        """Yield each runner's answer, or the exception that says how it was lost."""
        calls = {index: getattr(self._actors[index], method).remote(*args) for index in indices}
        return self._wait(calls, self._timeout)

    def replace(
        self, lost: Mapping[int, Exception], order: Order, weights: Any, repeats: Sequence[bytes]
    ) -> None:
        self._retire(lost)
        for index, found in self._launch(lost, order, weights, repeats).items():
            if found != self.descriptions[index]:
                raise RunnerError(
                    f"the replacement of runner {index} must have its spaces and slots, "
                    f"{self.descriptions[index][:3]}, found {found[:3]}",
                    index,
                )

    def finish(self, heard: Heard) -> dict[int, Any]:
        """Let the idle runners close their environments and handlers, and return their answers."""
        if not ray.is_initialized():
            return {}
        idle = self._actors.keys() - self._busy
        calls = {index: self._actors[index].close.remote(heard) for index in idle}
        return dict(self._wait(calls, min(self._timeout or _CLOSE_TIMEOUT, _CLOSE_TIMEOUT)))

    def kill(self) -> None:
        actors, self._actors, self._recipe = self._actors, {}, None
        if ray.is_initialized():  # or the user has stopped Ray, and this would start another
            for actor in actors.values():
                ray.kill(actor)

    def _wait(self, calls: Mapping[int, Any], timeout: float | None) -> Iterator[tuple[int, Any]]:
        self._busy.update(calls)
        for index, answer in outcomes(calls, timeout):
            if not isinstance(answer, Exception):
                self._busy.discard(index)
            yield index, answer

    def _retire(self, lost: Mapping[int, Exception]) -> None:
        for index, cause in lost.items():
            ray.kill(self._actors.pop(index))
            if self.restarts[index] >= self._max_restarts:
                raise RunnerError(
                    f"runner {index} was lost again after max_restarts={self._max_restarts}. "
                    f"The last cause: {type(cause).__name__}: {cause}",
                    index,
                ) from cause
            self.restarts[index] += 1

    def _launch(
        self, indices: Iterable[int], order: Order, weights: Any, repeats: Sequence[bytes]
    ) -> dict[int, Description]:
        found: dict[int, Description] = {}
        timeout, stored = self._start_timeout or _START_TIMEOUT, ray.put(order)
        while missing := [index for index in indices if index not in found]:
            calls, lost = {}, {}
            for index in missing:
                actor = self._actors[index] = self._factory.remote()
                restarts = self.restarts[index]
                calls[index] = actor.start.remote(
                    self._recipe, index, restarts, stored, weights, repeats
                )
            for index, answer in self._wait(calls, timeout):
                if isinstance(answer, Failure):
                    raise answer.as_error(index)
                if type(answer) is TimeoutError:
                    raise RunnerError(
                        f"runner {index} did not start within start_timeout={timeout:g} s: it "
                        f"needs {needs_of(self._options)}, and the cluster has "
                        f"{free_resources(self._options)} free. Either Ray cannot place it, or "
                        "its factories take longer",
                        index,
                    )
                if isinstance(answer, Exception):
                    lost[index] = answer
                else:
                    found[index] = answer
            self._retire(lost)
        return found
