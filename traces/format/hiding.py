"""Keeping keys, tokens and passwords out of what is written and shown."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from rlbus.traces.format.configs import by_value
from rlbus.utils.trees import is_container, leaves

HIDDEN = "<hidden>"

_MIN_KNOWN = 8  # a shorter secret, such as "none", would be found in innocent text
_TELLING = frozenset({"algorithm_end", "handler_failed", "launched", "stalled"})

# These match a name that is spelt as lower-case words with single spaces.
_OWNERS = (
    "access|account|admin|api|app|auth|anthropic|aws|azure|bearer|client|comet|db|encryption|"
    "github|hf|hub|licen[cs]e|master|neptune|openai|private|refresh|secret|service|signing|"
    "smtp|ssh|subscription|user|wandb"
)
_SURELY = (
    r"pass ?(?:word|phrase)s?|\w*passw(?:or)?d|credentials?|creds|authorization|"
    rf"(?:{_OWNERS}) ?(?:keys?|tokens?|secrets?|pass|pwd)"
)
_ANYWHERE = re.compile(rf"\b(?:{_SURELY})\b")
_AT_THE_END = re.compile(rf"\b(?:{_SURELY})$")
_OF_TEXT = re.compile(r"\b(?:secrets?|token|auth|cookies?|pwd)$")
_MAYBE = re.compile(r"(?:key|token|secret|\bpass|\bpat|\bauth|\bsig|signature)s?\b")
_OF_A_VOCABULARY = re.compile(
    r"\b(?:action|answer|audio|begin|bos|cls|end|eo[a-z]|first|image|last|mask|next|pad|padding|"
    r"per|sep|special|start|stop|think|unk|video) token$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SYMBOL = re.compile(r"<.*>|\[.*\]|\W*", re.DOTALL)

_FLAG = re.compile(r"--?[A-Za-z][\w./-]*")
_ASSIGNMENT = re.compile(r"([-+]*[\w./-]+)=(.*)", re.DOTALL)
_PAIR = re.compile(
    r"""(?<![\w.-])(?=[\w.-]{0,80}?(?:key|token|secret|pass|pwd|auth|cred|sig|cookie))
    (?P<name>--[\w.-]{1,99}(?=\ [^-])|[\w.-]{1,99}(?=\\?["']?\ ?[=:]))
    (?P<gap>\\?["']?\ ?[=:]\ ?|\ )
    (?=(?P<value>"[^"]{0,4096}"|'[^']{0,4096}'|\[[^\]]{0,4096}\]|[^\s&;,)}'"]{1,4096}))""",
    re.IGNORECASE | re.VERBOSE,
)
_SHAPES = re.compile(
    r"""://[^\s:/@]{0,256}:(?!\d+[/?\#])([^\s'"]{1,4096})@  # a URL's password
    | \bhttps?://([^\s:/@]{8,4096})@  # a token in the place of its user
    | (?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)
    | \b(?:Bearer|Authorization:\ \w+)\ ([\w.~+/=-]{8,})
    | \b((?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza)(?=[\w-]{0,99}[A-Z])[\w-]{20,})
    | \b(AKIA[0-9A-Z]{16})\b
    | PRIVATE\ KEY-----([^-]+)""",
    re.VERBOSE,
)


def as_recorded(config: Any) -> Any:
    """Return a config as traces and trackers record it: plain data, by value, with no secrets.

    OmegaConf's references are resolved. A function is its name and what it closes over, an object
    with no `repr` is its public attributes, and a large array is its shape and a digest.

    >>> def linear(start):
    ...     def schedule(left):
    ...         return start * left
    ...     return schedule
    >>> as_recorded({"lr": linear(0.1), "api_key": "abc", "max_tokens": 64})
    {'lr': '<function linear.<locals>.schedule with start=0.1>', 'api_key': '<hidden>', \
'max_tokens': 64}
    """
    return without_secrets(by_value(config))


def without_secrets(value: Any, config: Any = None) -> Any:
    """Return text, or a command's list of words, with `<hidden>` in the place of each secret.

    >>> without_secrets(["train.py", "--hub-token", "abc", "--max-tokens=64"])
    ['train.py', '--hub-token', '<hidden>', '--max-tokens=64']

    Args:
        value: Text, or lists and dicts of plain data.
        config: A config, whose secrets are hidden wherever `value` repeats them.
    """
    secrets = Secrets()
    secrets.hide({"config": by_value(config)})
    return secrets.hide({"config": value})["config"]


class Secrets:
    """Finds secrets by their names and their shapes, and from then on by their values too."""

    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}  # each with its spelling in JSON

    def may_be_in(self, event: str, raw: bytes) -> bool:
        """Tell quickly whether an encoded line needs `hide_in`."""
        if event in _TELLING or b'"config":' in raw:
            return True
        return bool(self._known) and any(secret in raw for secret in self._known.values())

    def hide_in(self, line: dict[str, Any]) -> None:
        """Change a parsed line."""
        line["data"], line["run"] = self.hide([line["data"], line["run"]])

    def hide(self, value: Any) -> Any:
        """Return plain data without secrets. Names count only under a key `"config"`.

        Elsewhere they are those of figures, and a game's `"secrets": 3` is a score.
        """
        return self._without_known(self._walk(value, None))

    def _walk(self, value: Any, name: str | None) -> Any:
        if isinstance(value, dict):
            return {key: self._item(key, item, name) for key, item in value.items()}
        if isinstance(value, list):
            return list(self._words(value, name))
        return self._text(value) if isinstance(value, str) else value

    def _item(self, key: Any, value: Any, parent: str | None) -> Any:
        if parent is None:
            return self._walk(value, "" if key == "config" else None)
        if _is_secret(str(key), value, parent):
            return self._learn(value)
        return self._walk(value, str(key))

    def _words(self, items: list[Any], name: str | None) -> Iterator[Any]:
        """Any list may be a command's, and one of two items a name and its value."""
        for before, item in zip(["", *items], items, strict=False):
            if not isinstance(item, str):
                yield self._walk(item, name)
            elif _is_named(str(before), item, len(items)) and _is_secret(str(before), item):
                yield self._learn(item)
            elif (pair := _ASSIGNMENT.fullmatch(item)) and _is_secret(*pair.groups()):
                yield f"{pair[1]}={self._learn(pair[2])}"
            else:
                yield self._text(item)

    def _text(self, text: str) -> str:
        text = self._cut_out(text, [one.span(one.lastindex or 0) for one in _SHAPES.finditer(text)])
        return self._cut_out(text, list(_secret_values(text)))

    def _cut_out(self, text: str, spans: list[tuple[int, int]]) -> str:
        parts: list[str] = []
        done = 0
        for start, end in spans:
            if start >= done:
                parts += text[done:start], self._learn(text[start:end])
                done = end
        return "".join(parts) + text[done:]

    def _learn(self, secret: Any) -> str:
        for text in leaves(secret, is_container):
            if isinstance(text, str) and len(text) >= _MIN_KNOWN and text.isprintable():
                self._known[text] = orjson.dumps(text)[1:-1]
        self._known.pop(HIDDEN, None)
        return HIDDEN

    def _without_known(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_known(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._without_known(item) for item in value]
        if isinstance(value, str):
            for secret in sorted((s for s in self._known if s in value), key=len, reverse=True):
                # The password "postgres" is no part of "postgresql://".
                whole = re.escape(secret) + ("(?![a-z])" if secret.isalpha() else "")
                value = re.sub(whole, HIDDEN, value)
        return value


def _is_named(before: str, item: str, length: int) -> bool:
    """Tell whether an item of a list may be the value of the one before it."""
    follows_flag = bool(_FLAG.fullmatch(before)) and item[:2] != "--"
    return follows_flag or (length == 2 and _looks_random(item))


def _secret_values(text: str) -> Iterator[tuple[int, int]]:
    """Find them in a URL's query, a connection string, a command, JSON, or an object's `repr`."""
    for pair in _PAIR.finditer(text):
        name, gap, value = pair.groups()
        start, end = pair.span("value")
        if value[0] in "\"'":
            start, end = start + 1, end - 1
        elif gap != " " and gap[-1] == " " and (value.isalpha() or "(" in value or "[" in value):
            continue  # prose, or a line of source in a traceback
        if _is_secret(name, text[start:end]):
            yield start, end


def _is_secret(key: str, value: Any, parent: str = "") -> bool:
    """A switch is never a secret, and a number only under a name that leaves no doubt."""
    if not value or value is True or value in ("None", "True", "False", "null", "true", "false"):
        return False
    name = " ".join(_WORD.findall(key)).lower()
    if name in ("key", "pass", "token"):
        name = " ".join([*_WORD.findall(parent)[-1:], name]).lower()
    items = value if isinstance(value, list) else [value]
    texts = [item for item in items if isinstance(item, str) and not _is_number(item)]
    is_token = name.endswith(("token", "tokens"))
    if is_token and not isinstance(value, dict) and all(map(_SYMBOL.fullmatch, texts)):
        return False  # a count, an id or a tokeniser's symbol
    if _AT_THE_END.search(name) or (texts and _ANYWHERE.search(name)):
        return True
    if _OF_TEXT.search(name) and not _OF_A_VOCABULARY.search(name):
        return bool(texts) or (isinstance(value, dict) and not is_token)
    found = leaves(value, is_container) if _MAYBE.search(name) else ()
    return any(isinstance(item, str) and _looks_random(item) for item in found)


def _is_number(text: str) -> bool:
    return len(text) < 10 and text.lstrip("-").replace(".", "", 1).isdigit()


def _looks_random(text: str) -> bool:
    """`obs_key="robot0_agentview_image"` does not."""
    digits = sum(map(str.isdigit, text[:200]))
    is_mixed = text != text.lower() and text != text.upper()
    return len(text) >= 16 and " " not in text and digits >= (2 if is_mixed else 5)
