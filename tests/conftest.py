import sys
from pathlib import Path

import pytest
from hypothesis import settings

from rlbus.events import Bus
from support.loopback import stay_on_loopback

stay_on_loopback()
# `python -m pytest` puts the checkout on the path, where `kernels/` hides a package that TRL needs.
sys.path[:] = [
    one for one in sys.path if Path(one).resolve() != Path(__file__).resolve().parents[1]
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("brief", settings.get_profile("seeded"), max_examples=20)  # make check
settings.load_profile("seeded")


@pytest.fixture
def bus():
    with Bus() as bus:
        yield bus
