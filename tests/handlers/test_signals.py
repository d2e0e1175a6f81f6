"""`StopOnSignal` beside an event loop. Real jobs are signalled in tests/front."""

import asyncio
import queue
import signal
import sys
import time

import pytest

from rlbus.events import Bus, Stalled
from rlbus.handlers import StopOnSignal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.parametrize("loop_is_first", [False, True])
def test_an_event_loop_keeps_its_signals_and_a_repeat_is_still_seen(loop_is_first):
    async def main():
        came, stalls = asyncio.Event(), queue.Queue()
        with Bus() as bus:
            bus.subscribe(Stalled, stalls.put)
            set_up = [
                lambda: bus.add(StopOnSignal(signal.SIGTERM, signal.SIGUSR2)),
                lambda: asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, came.set),
            ]
            for step in set_up[::-1] if loop_is_first else set_up:
                step()
            for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGTERM):
                signal.raise_signal(number)
                time.sleep(0.6)
            assert stalls.get(timeout=60).reason == "SIGTERM came again"
        signal.raise_signal(signal.SIGUSR1)
        await asyncio.wait_for(came.wait(), 60)
        assert stalls.empty()

    asyncio.run(main())
    assert signal.set_wakeup_fd(-1) == -1


def test_a_signal_that_a_launcher_passes_on_twice_is_no_stall():
    stalls = []
    with Bus() as bus:
        bus.subscribe(Stalled, stalls.append)
        rule = StopOnSignal()
        bus.add(rule)
        signal.raise_signal(signal.SIGTERM)  # `timeout` signals its child, and then the group
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.1)
        assert rule.received == signal.SIGTERM
    assert stalls == []
