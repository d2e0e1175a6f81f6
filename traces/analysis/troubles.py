"""What went wrong in a stretch of a trace: errors, failing handlers, stalls, NaN and infinity."""

import re
from array import array
from collections import Counter
from typing import Any

from attrs import Factory, define

from rlbus.traces.analysis.figures import flat_field
from rlbus.traces.format.encoding import keys_to
from rlbus.traces.format.reading import Line, Place

_MAX_MESSAGES = 5  # past this many of one type from one place, the rest count as one error
_FRAME = re.compile(r'^  File ".*', re.MULTILINE)
_NUMBER = re.compile(r"-?\b\w*\d[\w.+-]*")  # a counter, a reading or an id
_FIGURES = ("result", "metrics", "evaluation_metrics")


@define
class Trouble:
    """One error or one key: how it first looked, and everywhere that it appeared."""

    about: dict[str, Any]
    places: "array[float]" = Factory(lambda: array("d"))  # line, step
    fatal: bool = False
    """Whether the last of them ended the run."""


@define
class Troubles:
    failures: dict[tuple[str, ...], Trouble] = Factory(dict)
    """By handler and type of error."""
    errors: dict[tuple[str, ...], Trouble] = Factory(dict)
    non_finite: dict[tuple[str, ...], Trouble] = Factory(dict)
    first_non_finite: dict[str, Any] | None = None
    stalls: list[dict[str, Any]] = Factory(list)
    _messages: Counter[tuple[str, str]] = Factory(Counter)
    _counted: dict[tuple[str, ...], tuple[tuple[int, int], bool]] = Factory(dict)

    def see_failure(self, number: Place, line: Line) -> None:
        """Take a `handler_failed`."""
        handler, error = str(line["data"].get("handler")), self._error(line)
        if handler not in error.about["handlers"]:
            error.about["handlers"].append(handler)
        kind, message, _ = _described(line)
        about = {"handler": handler, "event": _failed_event(line), "error": f"{kind}: {message}"}
        for trouble in (error, self.failures.setdefault((handler, kind), Trouble(about))):
            trouble.places.extend((number, line["step"]))

    def see_crash(self, number: Place, line: Line) -> None:
        """Take the `algorithm_end` of a run that failed, perhaps by a handler's error."""
        error = self._error(line)
        if not (error.about["handlers"] and error.places[-1] == line["step"]):
            error.places.extend((number, line["step"]))
        error.fatal = line["runner"] is None
        error.about["traceback"] = _described(line)[2]  # it has the loop's frames too

    def see_non_finite(self, number: Place, line: Line) -> None:
        """Take a line that has `non_finite`."""
        is_copy = line["event"] == "handler_failed"  # which holds the event that it failed on
        event = _failed_event(line) if is_copy else line["event"]
        source, step = line["source"], line["step"]
        if event == "algorithm_init":  # an infinite bound in a config is no trouble
            return
        values: dict[str, str] = {}
        for place, value in line["non_finite"].items():
            if self.first_non_finite is None:
                self.first_non_finite = {"event": line["event"], "path": place, "value": value}
                self.first_non_finite.update(source=source, step=step, line=int(number + 0.5))
            keys = keys_to(line, place)[3 if is_copy else 1 :]
            values.setdefault("/".join(keys[len(keys) > 1 and keys[0] in _FIGURES :]), value)
        for key, value in values.items():
            name = event, source, key
            about = {"key": key, "value": value, "event": event, "source": source}
            trouble = self.non_finite.setdefault(name, Trouble(about))
            # One event may be written both in its own line and in those of its failures.
            clock = step, line["iteration"]
            when, was_copy = self._counted.get(name, (None, False))
            if when != clock or not (is_copy or was_copy):
                trouble.places.extend((number, step))
            if when != clock or not is_copy:
                self._counted[name] = clock, is_copy

    def see_stall(self, line: Line) -> None:
        """Take a `stalled`."""
        stacks = {name: str(stack) for name, stack in flat_field(line, "stacks").items()}
        reason = str(line["data"].get("reason"))
        self.stalls.append({"step": line["step"], "reason": reason, "stacks": stacks})

    def see_nan_stop(self, since: Place) -> None:
        """Take a stop for NaN, in the iteration that began after the line `since`."""
        for (event, *_), trouble in self.non_finite.items():
            trouble.fatal = event in ("train_result", "learn_end") and trouble.places[-2] > since

    def _error(self, line: Line) -> Trouble:
        """Return the error that a line is one more of. Its numbers do not make it another."""
        kind, message, traceback = _described(line)
        origin = kind, "".join(_FRAME.findall(traceback)[-1:])
        key: tuple[str, ...] = *origin, _NUMBER.sub("#", message)
        if key not in self.errors:
            self._messages[origin] += 1
            if self._messages[origin] > _MAX_MESSAGES:
                key = origin
        about = {"type": kind, "message": message, "traceback": traceback, "handlers": []}
        error = self.errors.setdefault(key, Trouble(about))
        error.about["last_message"] = message
        return error


def _failed_event(line: Line) -> str:
    failed = line["data"].get("failed_event")
    return str(failed.get("event") if isinstance(failed, dict) else None)


def _described(line: Line) -> tuple[str, str, str]:
    """Return the type, message and traceback. An end emitted by hand may give only a reason."""
    error = flat_field(line, "error")
    message = error.get("message", line["data"].get("reason") or "")
    return str(error.get("type", "Error")), str(message), str(error.get("traceback", ""))
