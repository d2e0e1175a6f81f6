"""Checks of values on a device share one transfer, and still name what is wrong."""

import pytest

from rlbus.connectors import ConnectorError
from rlbus.connectors.state.verdicts import Verdicts, read_together, refuse_where
from support.libraries import NUMPY, STRICT, TORCH, every_library, on, transfers


@every_library
def test_the_first_bad_position_is_named(library):
    refuse_where(library([[False, False]]), str)
    with pytest.raises(ConnectorError, match="row 1, column 0"):
        refuse_where(library([[False, False], [True, True]]), "row {}, column {}".format)


@on(NUMPY, TORCH)
def test_flags_on_the_host_never_wait(library):
    with read_together(), pytest.raises(ConnectorError):
        refuse_where(library([True]), str)


def test_the_checks_of_an_action_and_of_two_events_take_one_transfer():
    verdicts, fine = Verdicts(), STRICT([False] * 50)
    with transfers() as moved:
        with verdicts.gathering(read=False):
            refuse_where(fine, str)
        with verdicts.gathering():
            for _ in range(2):
                with read_together():
                    refuse_where(fine, str)
    assert moved == [(3,)]


def test_the_earliest_failure_is_raised_once():
    verdicts = Verdicts()
    with verdicts.gathering(read=False):
        for name, flag in {"fine": False, "action": True, "obs": True}.items():
            refuse_where(STRICT([False, flag]), f"{name} in row {{}}".format)
    with pytest.raises(ConnectorError, match="action in row 1"):
        verdicts.read()
    verdicts.read()
