import pickle
import sys
from pathlib import Path

import pytest

from rlbus.connectors import ConnectorError, pickling
from rlbus.utils.archive import read_archive
from support.pickled_cases import BY_VALUE, CASES, go_on, trained
from support.steps import assert_same

FOLDER = Path(__file__).parents[2] / "formats" / "v1" / "pickles"
EXPECTED = read_archive(FOLDER / "expected.npz", kind="expected", version=1)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*pickle")), ids=lambda path: path.name)
def test_the_releases_pickles_go_on_as_they_did_there(path):
    pytest.importorskip("numpy", minversion="2")  # the pickles name its modules
    if path.stem in BY_VALUE:
        pytest.importorskip("ray.cloudpickle")  # which rebuilds their functions
        if sys.version_info[:2] != (3, 11):
            pytest.skip("it holds Python 3.11's bytecode")
    assert_same(go_on(pickle.loads(path.read_bytes())), EXPECTED[path.stem], 1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if name not in BY_VALUE])
def test_a_pickle_is_data_under_public_names(name):
    held = trained(CASES[name])
    data = pickle.dumps(held)
    assert_same(go_on(pickle.loads(data)), go_on(held))
    if name != "own":  # a user's subclass pickles its attributes, whatever they are
        assert data.count(b"rlbus.") == 1 and b"_node" not in data


def test_a_view_still_shares_its_mapping():
    held = pickle.loads(pickle.dumps(trained(CASES["per_agent"])))
    held["pipeline"].mapping = lambda agent: "b"
    assert held["view"].policy_for("new") == "b"


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "FORMAT", 99)
        data = pickle.dumps(trained(CASES["frames"]))
    with pytest.raises(ConnectorError, match=r"format 99 .* needs a newer rlbus"):
        pickle.loads(data)
