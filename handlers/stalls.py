"""Saying where a run hangs."""

import sys
import threading
import traceback

from rlbus.events import Bus, Stalled
from rlbus.traces import without_secrets


def report_stall(bus: Bus, reason: str, idle_seconds: float | None = None) -> None:
    """Emit every other thread's stack, and print them, since only rank 0 has a trace."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()  # noqa: SLF001  (documented, for this very use)
    stacks: dict[str, str] = {}
    for ident, frame in reversed(frames.items()):
        name = names.get(ident, "a foreign thread")
        if not name.startswith("rlbus "):
            stacks[f"{name} {ident}" if name in stacks else name] = without_secrets(
                "".join(traceback.format_stack(frame))
            )
    event = Stalled(reason=reason, idle_seconds=idle_seconds, stacks=stacks)
    # Whatever holds the run up may hold a handler or the terminal up too.
    for job in (lambda: bus.closed or bus.emit(event), lambda: _print(event, bus.rank)):
        threading.Thread(target=job, name="rlbus stall", daemon=True).start()


def _print(event: Stalled, rank: int) -> None:
    stacks = "".join(f"{name}:\n{stack}" for name, stack in event.stacks.items())
    who = f"rank {rank}" if rank else "the run"
    print(f"rlbus: {who} is stalled: {event.reason}\n{stacks}", end="", file=sys.stderr, flush=True)
