"""What went wrong in a stretch of a trace: errors, failing handlers, NaN and infinity."""

import re
from array import array
from typing import Any

from attrs import Factory, define

from rlbus.traces.analysis.figures import flat_field
from rlbus.traces.format.encoding import keys_to
from rlbus.traces.format.reading import Line, Place

_MAX_MESSAGES = 200  # past this many errors, those of one type and place count as one
_FRAME = re.compile(r'^  File ".*', re.MULTILINE)
_FIGURES = ("result", "metrics", "evaluation_metrics")


@define
class Failure:
    """The failures of one handler with one type of error."""

    message: str
    event: str
    steps: "array[float]" = Factory(lambda: array("d"))


@define
class Troubles:
    """Each error and each key is kept as it first appeared, with a count."""

    failures: dict[tuple[str, str], Failure] = Factory(dict)
    errors: dict[tuple[str, ...], dict[str, Any]] = Factory(dict)
    non_finite: dict[tuple[str, ...], dict[str, Any]] = Factory(dict)
    first_non_finite: dict[str, Any] | None = None

    def see_failure(self, line: Line) -> None:
        """Take a `handler_failed`."""
        handler, error = str(line["data"].get("handler")), self._error(line)
        error["count"] += 1
        if handler not in error["handlers"]:
            error["handlers"].append(handler)
        if (handler, error["type"]) not in self.failures:
            during = flat_field(line, "failed_event").get("event")
            self.failures[handler, error["type"]] = Failure(error["message"], str(during))
        self.failures[handler, error["type"]].steps.append(line["step"])

    def see_crash(self, line: Line) -> None:
        """Take the `algorithm_end` of a run that failed, perhaps by a handler's error."""
        error = self._error(line)
        error.update(count=max(error["count"], 1), fatal=line["runner"] is None)
        error["traceback"] = _described(line)[2]  # it has the loop's frames too

    def see_non_finite(self, number: Place, line: Line) -> None:
        """Take a line that has `non_finite`."""
        event, source, step = line["event"], line["source"], line["step"]
        values: dict[str, str] = {}
        for place, value in line["non_finite"].items():
            if self.first_non_finite is None:
                self.first_non_finite = {"event": event, "path": place, "value": value}
                self.first_non_finite.update(source=source, step=step, line=int(number + 0.5))
            keys = keys_to(line, place)[1:]
            values.setdefault("/".join(keys[len(keys) > 1 and keys[0] in _FIGURES :]), value)
        for key, value in values.items():
            first = {"key": key, "value": value, "step": step, "event": event, "source": source}
            self.non_finite.setdefault((event, source, key), {**first, "count": 0})["count"] += 1

    def _error(self, line: Line) -> dict[str, Any]:
        kind, message, traceback = _described(line)
        raised_at = "".join(_FRAME.findall(traceback)[-1:])
        key: tuple[str, ...] = kind, raised_at, message
        if key not in self.errors and len(self.errors) >= _MAX_MESSAGES:
            key = key[:2]
        first = {"type": kind, "message": message, "traceback": traceback, "step": line["step"]}
        return self.errors.setdefault(key, {**first, "count": 0, "handlers": [], "fatal": False})


def _described(line: Line) -> tuple[str, str, str]:
    """Return the type, message and traceback. An end emitted by hand may give only a reason."""
    error = flat_field(line, "error")
    message = error.get("message", line["data"].get("reason") or "")
    return str(error.get("type", "Error")), str(message), str(error.get("traceback", ""))
