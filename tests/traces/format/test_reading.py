import gzip
import json
import tracemalloc

import pytest

from rlbus.events import EpisodeEvent
from rlbus.traces import TraceError, TraceWarning, read_trace


@pytest.fixture
def raws(process, path):
    with process() as loop, loop.bus.run("ppo"):
        loop.iterate(1.5, loss=0.5)
    return path.read_bytes().splitlines(keepends=True)


def parsed(raws):
    return [json.loads(raw) for raw in raws]


def changed(raw, **fields):
    return json.dumps({**json.loads(raw), **fields}).encode() + b"\n"


def test_lines_come_as_written(raws, path):
    assert list(read_trace(path)) == parsed(raws)


def test_events_are_chosen_by_name_or_class(raws, path):
    def names(events):
        return [line["event"] for line in read_trace(path, events)]

    assert names("learn_end") == ["learn_end"]
    assert names([EpisodeEvent, "train_result"]) == ["episode_end", "train_result"]
    with pytest.raises(TypeError, match="name or class"):
        read_trace(path, [3])


def test_gzip(raws, tmp_path):
    packed, path = gzip.compress(b"".join(raws)), tmp_path / "trace.jsonl.gz"
    path.write_bytes(packed)
    assert list(read_trace(path)) == parsed(raws)
    path.write_bytes(packed[:-20])
    with pytest.raises(TraceError, match=r"cannot decompress .*jsonl\.gz"):
        list(read_trace(path))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \r\n\n"),
        lambda text: text.rstrip(),
    ],
)
@pytest.mark.filterwarnings("error")
def test_other_spellings_read_as_clean(raws, path, respell):
    path.write_bytes(respell(b"".join(raws)))
    assert list(read_trace(path)) == parsed(raws)


def test_a_line_cut_anywhere_is_skipped_and_stays_so_after_a_resume(raws, path, process):
    for length in range(1, len(raws[3]) - 1):
        path.write_bytes(b"".join(raws[:3]) + raws[3][:length])
        with pytest.warns(TraceWarning, match="line 4: skipped a line cut short"):
            assert list(read_trace(path)) == parsed(raws[:3])
        with process() as loop:
            loop.begin()
        with pytest.warns(TraceWarning, match="line 4: skipped a line cut short"):
            assert [line["seq"] for line in read_trace(path)] == [0, 1, 2, 0]


def test_a_writer_killed_in_its_first_line(raws, path):
    path.write_bytes(b"".join([*raws[:2], raws[2][:30], b"\n", raws[0][:5], b"\n", raws[0]]))
    with pytest.warns(TraceWarning) as caught:
        assert len(list(read_trace(path))) == 3
    assert len(caught) == 2


DAMAGE = {
    "is not JSON": lambda raw: raw[:40] + b"\n",
    "is not JSON in UTF-8": lambda raw: raw.replace(b"train", b"tr\xffin"),
    "is not a JSON object": lambda raw: b"[1]\n",
    "has no `time`": lambda raw: raw.replace(b'"time"', b'"tyme"'),
    "has a count that is negative or not a whole number": lambda raw: changed(raw, step="10"),
    "has a count that is negative": lambda raw: changed(raw, step=-1),
    "has a `time` that is not": lambda raw: changed(raw, time=1.7e12),
    "has a wrong kind of `non_finite`": lambda raw: changed(raw, non_finite={"data.x": "1"}),
    "has an episode whose return": lambda raw: raw.replace(b'"return":1.5', b'"return":"1,5"'),
    "is longer than the limit of 1,048,576": lambda raw: changed(raw, pad="x" * 3_000_000),
    "is nested deeper than the limit of 100": lambda raw: b'{"a":%b}\n' % (b"[" * 100 + b"]" * 100),
    "is nested deeper": lambda raw: b'{"a":%b}\n' % (b"[" * 10**5 + b"]" * 10**5),
}


@pytest.mark.parametrize("why", DAMAGE)
def test_damage_names_the_file_and_line_or_is_counted(raws, path, why):
    path.write_bytes(b"".join([*raws[:2], DAMAGE[why](raws[2]), *raws[3:]]))
    with pytest.raises(TraceError) as caught:
        list(read_trace(path))
    assert f"{path} is damaged: line 3 {why}" in str(caught.value)
    with pytest.warns(TraceWarning, match="skipped 1 damaged"):
        assert list(read_trace(path, skip_bad=True)) == parsed(raws[:2] + raws[3:])


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n\n", "is empty"),
        (b'{"event": "login", "level": "info"}\n', "not an rlbus trace.*line 1 has no `time`"),
        (b'{"format": 3, "codec": "vp9"}\n', "newer rlbus"),
        (b'{\n  "a": 1\n}\n', "not an rlbus trace.*line 1 is not JSON"),
        (b"step,return\n1,2\n", "not an rlbus trace.*line 1 is not JSON"),
    ],
)
def test_other_files_name_the_cause(path, content, cause, skip_bad):
    path.write_bytes(content)
    with pytest.raises(TraceError, match=cause):
        list(read_trace(path, skip_bad=skip_bad))


def test_a_folder_and_a_missing_file(tmp_path):
    with pytest.raises(TraceError, match="is a folder"):
        list(read_trace(tmp_path))
    with pytest.raises(TraceError, match=r"none\.jsonl: No such file"):
        list(read_trace(tmp_path / "none.jsonl"))


def test_a_newer_format_is_never_skipped(raws, path):
    path.write_bytes(b"".join([*raws, changed(raws[0], format=3)]))
    with pytest.raises(TraceError, match=r"line 10: the trace has format 3 .* reads format 2"):
        list(read_trace(path, skip_bad=True))


def test_memory_does_not_grow_with_the_file(raws, path):
    path.write_bytes(raws[0] + raws[2] * 10_000)
    tracemalloc.start()
    count = sum(1 for _ in read_trace(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10_001
    assert peak < path.stat().st_size / 20
