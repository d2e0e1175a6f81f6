import functools
import pickle
import sys
from pathlib import Path

import pytest

from rlbus.connectors import ConnectorError, Pipeline, pickling
from rlbus.utils.archive import read_archive
from support.pickled_cases import (
    BY_VALUE,
    CASES,
    build,
    deploy,
    edited,
    go_on,
    play,
    resume,
    trained,
)
from support.steps import assert_same

FORMATS = Path(__file__).parents[2] / "formats"
PICKLES = sorted(FORMATS.glob("v*/pickles/*pickle"))


@functools.cache
def recorded(path):
    return read_archive(path, kind="expected", version=1)


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def test_the_releases_pickles_go_on_as_they_did_there(path):
    pytest.importorskip("numpy", minversion="2")  # the pickles name its modules
    if path.stem in BY_VALUE:
        pytest.importorskip("ray.cloudpickle")  # which rebuilds their functions
        if sys.version_info[:2] != (3, 11):
            pytest.skip("it holds Python 3.11's bytecode")
    expected = recorded(path.with_name("expected.npz"))[path.stem]
    assert_same(go_on(pickle.loads(path.read_bytes())), expected, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_releases_files_and_states_go_on_as_they_did_there(name):
    kept, pipeline = recorded(FORMATS / "v2" / "pipeline_states.npz")[name], build(CASES[name])
    pipeline.load_state_dict(kept["state"])
    assert_same(resume(pipeline), kept["resumed"], 1e-5)
    if name != "script":  # whose classes are not registered
        loaded = Pipeline.load(FORMATS / "v2" / "pipelines" / f"{name}.npz")
        assert_same(deploy(loaded), kept["deployed"], 1e-5)


@pytest.mark.parametrize("is_released", [True, False])
def test_a_pickled_view_catches_up_with_an_edit_from_before(is_released):
    pytest.importorskip("numpy", minversion="2")
    data = (FORMATS / "v2" / "edited.pickle").read_bytes() if is_released else None
    held = pickle.loads(data or pickle.dumps(edited()))
    abreast = held["abreast"].connectors()
    for view in (held["behind"], held["abreast"]):
        assert play(view, 0, 1, begin=True)[0][1].shape == (3, 10)
        assert view.keep_tensors and view[1][0].stats is held["pipeline"][1][0].stats
    assert held["abreast"].connectors() == abreast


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
