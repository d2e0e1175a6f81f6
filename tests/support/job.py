"""A job on `rlbus.run`, for tests that signal and kill it. Each line of its input is an order.

It takes 10 steps for each result, and its model counts those results.
"""

import ctypes
import sys
import threading
import time

import rlbus


class Count:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def train(bus, model):
    bus.clock.advance(steps=10)
    model.count += 1
    bus.emit(rlbus.TrainResult(result={"count": model.count}))


def hang_in_compiled_code():
    """Wait for a mutex that is held, which no signal interrupts."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    print("hung", flush=True)
    libc.pthread_mutex_lock(mutex)


def idle_worker():
    time.sleep(600)


def main(folder, stall_after="600", *_):
    model = Count()
    threading.Thread(target=idle_worker, name="loader", daemon=True).start()
    with rlbus.run(folder, {"lr": 1}, objects={"m": model}, stall_after=float(stall_after)) as bus:
        print(f"ready {model.count}", flush=True)
        while not bus.stop_requested and (order := sys.stdin.readline().strip()):
            if order == "hang":
                hang_in_compiled_code()
            train(bus, model)
            print(f"trained {model.count}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
