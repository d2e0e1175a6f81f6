import io
import json
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rlbus import connectors as c
from rlbus.connectors import Connector, ConnectorError, Pipeline
from rlbus.utils.archive import MAX_BYTES
from support.steps import assert_same, ready, start

FORMAT_1 = Path(__file__).parents[2] / "formats" / "v1" / "pipeline.npz"


@pytest.fixture
def path(tmp_path):
    pipeline = ready(c.MeanStdFilter(), c.FrameStack(2))
    pipeline(start(1, 3, 8))
    pipeline.save(tmp_path / "new" / "pipeline.npz")
    return tmp_path / "new" / "pipeline.npz"


def rewrite(path, old, new):
    arrays = dict(np.load(path))
    text = arrays["manifest"].tobytes().decode()
    assert old in text
    arrays["manifest"] = np.frombuffer(text.replace(old, new).encode(), np.uint8)
    np.savez(path, **arrays)


def test_a_file_loads_frozen_with_its_statistics_and_no_history(path):
    loaded = Pipeline.load(path)
    assert_same(loaded.observe([8.0]), [0, 1.1094002], 1e-6)
    assert loaded[0].count == 3
    training = Pipeline.load(path, training=True)
    training(start(1, 1))
    assert training[0].count == 5
    assert json.loads(np.load(path)["manifest"].tobytes())["format"] == 2


def test_the_kept_file_of_format_1_opens():
    loaded = Pipeline.load(FORMAT_1)
    assert loaded.policy_for("red") == "team"
    assert_same(loaded["team"]["MeanStdFilter"].mean, {"x": [4]})
    seen = loaded.start({"x": [8.0], "gear": 2}, agent_id="red")
    assert_same(seen, [0, 0, 0, 0, 1, 1.1094002], 1e-6)
    assert loaded.act([0.5], agent_id="red") == [7.5]


def test_every_kind_of_space_survives(tmp_path):
    space = spaces.Dict(
        [
            ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])])),
            ("m", spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, 0]])),
            ("a", spaces.Box(np.array([0, -np.inf]), np.array([1e-9, 2]), dtype=np.float64)),
            ("t", spaces.Text(5, charset="ab")),
            ("b", spaces.Box(0, 1, (), bool)),
        ]
    )
    ready(c.MeanStdFilter(keys=["a"]), obs=space, act=space).save(tmp_path / "p")
    loaded = Pipeline.load(tmp_path / "p").action_space
    assert (loaded, list(loaded)) == (space, list(space))


@pytest.mark.thorough
def test_a_kill_while_saving_leaves_the_previous_file(path):
    script = f"""
import os, signal, sys
from rlbus.connectors import Pipeline
pipeline = Pipeline.load({str(path)!r}, training=True)
pipeline.start([1.0])
def kill_midway(frame, event, arg):
    if event == "return" and frame.f_code.co_name == "write_array":
        os.kill(os.getpid(), signal.SIGKILL)
sys.setprofile(kill_midway)
pipeline.save({str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert Pipeline.load(path)[0].count == 3


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def claim_a_terabyte(path):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("manifest.npy", header.getvalue())


def expand(path):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr("large.npy", b"0")
        file.getinfo("large.npy").file_size = MAX_BYTES + 1


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(np.float64(4).tobytes())] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "empty": (lambda p: p.write_bytes(b""), "empty"),
    "missing": (Path.unlink, "No such file"),
    "cut": (lambda p: p.write_bytes(p.read_bytes()[:-40]), "cut short"),
    "flipped": (flip_a_bit, "damaged"),
    "foreign": (lambda p: np.savez(p, weights=np.ones(3)), "no manifest"),
    "pickle": (lambda p: p.write_bytes(pickle.dumps(Trap(p.with_name("ran")))), "not an rlbus"),
    "pickled member": (lambda p: np.savez(p, manifest=[Trap(p.with_name("ran"))]), "pickled"),
    "newer": (lambda p: rewrite(p, '"format": 2', '"format": 3'), "format 3"),
    "other kind": (
        lambda p: rewrite(p, '"kind": "pipeline"', '"kind": "checkpoint"'),
        "checkpoint",
    ),
    "unknown": (
        lambda p: rewrite(p, "FrameStack", "os.system"),
        r"register_connector\('os.system'",
    ),
    "huge setting": (lambda p: rewrite(p, '"num_frames": 2', '"num_frames": 10000000000'), "limit"),
    "bad count": (lambda p: rewrite(p, '"count": 3', '"count": -3'), "count"),
    "lost key": (lambda p: rewrite(p, '"members"', '"others"'), "damaged"),
    "huge header": (claim_a_terabyte, "limit"),
    "expanding": (expand, "limit"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_is_named_with_the_cause(path, kind):
    damage, cause = DAMAGE[kind]
    damage(path)
    with pytest.raises(ConnectorError, match=cause) as raised:
        Pipeline.load(path)
    assert str(path) in str(raised.value)
    assert not path.with_name("ran").exists()


def test_a_users_connector_is_saved_only_if_it_can_be_rebuilt(path):
    class Scale(Connector):
        def __init__(self, factor=1.0):
            self.factor = factor

    class Hidden(Connector):
        def __init__(self, factor=1.0):
            self._factor = factor

    class Inverted(Connector):
        def __init__(self, factor=1.0):
            self.factor = 1 / factor

    with pytest.raises(ConnectorError, match="register_connector"):
        ready(Scale(3)).save(path)
    for cls in (Scale, Hidden, Inverted):
        c.register_connector(cls.__name__, cls)
    for cls in (Hidden, Inverted):
        with pytest.raises(ConnectorError, match=r"config\(\)"):
            ready(cls(4)).save(path)
    assert Pipeline.load(path)[0].count == 3
    ready(Scale(3)).save(path)
    assert Pipeline.load(path)[0].factor == 3
    assert [file.name for file in path.parent.iterdir()] == ["pipeline.npz"]
