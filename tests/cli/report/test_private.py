import pytest

from rlbus.cli.report.private import scrubbed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/ann/my work/train.py", line 3', 'File "…/train.py", line 3'),
        ("/opt/ann/lib/site-packages/torch/nn/x.py:3", "…/torch/nn/x.py:3"),
        ("python /scratch/ann/train.py --out=/data/ann/run", "python …/train.py --out=…/run"),
        (r"C:\Users\ann\runs\trace.jsonl, run 0", "…/trace.jsonl, run 0"),
        ("/Users/ann", "~"),
        ("/mnt/disk/home/ann/x", "…/x"),
        ("../../home/ann/x", "../..~/x"),
        ("file:///data/ann/x and sqlite:////data/ann/y.db", "file://…/x and sqlite:///…/y.db"),
        ("no route to node7.lab (node7), node70", "no route to (host).lab ((host)), node70"),
        ("runs/a/trace.jsonl at 3 steps/s, 1 / 2, </b></u>, https://a.org/b/c, ALE/Pong-v5", None),
    ],
)
def test_paths_and_hosts_are_left_out(text, expected):
    assert scrubbed({"texts": [text, 1]}, ["node7"]) == {"texts": [expected or text, 1]}


def test_paths_that_differ_stay_different_without_naming_a_user():
    texts = ["/home/ann/a/data.npz", "/home/ann/b/data.npz", "/home/ann/x", "/home/bob/x"]
    assert scrubbed(texts, []) == ["…/a/data.npz", "…/b/data.npz", "…/x", "…/x"]
