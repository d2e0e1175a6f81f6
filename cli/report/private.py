"""A report is made to be passed on, so it leaves out the host and the user's paths."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rlbus.utils.trees import is_container, leaves, map_leaves

_HOME = re.compile(  # whose name is the user's
    r"(?:\b[A-Za-z]:|(?<![\w.])(?:/[\w.-]+){0,3})?[/\\]{1,2}(?:home|Users)[/\\]+[^\s/\\\"',;:)\]]+"
)
_ROOT = r"(?:~|\b[A-Za-z]:|/[\w.@+-]+)[/\\]"
_PATH = re.compile(
    rf"(?<=[\"']){_ROOT}[^\"'\n]+(?=[\"'])"  # within quotes, it may hold spaces
    rf"|(?:(?<![\w./:<>)\]-])|(?<=://)|(?<=:///)){_ROOT}[^\s\"',;:)\]]+"
)
_PACKAGE = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


def scrubbed(tree: Any, hosts: Iterable[str]) -> Any:
    """Cut each absolute path to as much of its end as tells it from the others in the tree.

    >>> scrubbed(["--out=/home/ann/a/run", 'File "/data/my b/run"', "node7: a/b, 3/s"], ["node7"])
    ['--out=…/a/run', 'File "…/my b/run"', '(host): a/b, 3/s']
    """
    texts = {t: _HOME.sub("~", t) for t in leaves(tree, is_container) if isinstance(t, str)}
    ends = _ends({path for text in texts.values() for path in _PATH.findall(text)})
    # A host is also known by its first part. A name of one or two letters would be in any text.
    known = {name for host in hosts for name in (host, host.partition(".")[0]) if len(name) > 2}
    names = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))

    def scrub(leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        text = _PATH.sub(lambda path: ends[path[0]], texts[leaf])
        return re.sub(rf"(?<![^\W_])(?:{names})(?![^\W_])", "(host)", text) if names else text

    return map_leaves(scrub, tree, branch=is_container)


def _ends(paths: set[str]) -> dict[str, str]:
    parts = {path: tuple(re.findall(r"[^/\\]+", _PACKAGE.sub("", path))) for path in paths}
    shared = Counter(one[start:] for one in set(parts.values()) for start in range(len(one)))
    ends = {}
    for path, one in parts.items():
        suffixes = (one[start:] for start in reversed(range(len(one))))
        end = one if _PACKAGE.match(path) else next((s for s in suffixes if shared[s] == 1), one)
        ends[path] = "/".join(["…", *(part for part in end if part != "~")])
    return ends
