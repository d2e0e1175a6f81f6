"""Rollouts with given outcomes."""

from contextlib import suppress

from rlbus.events import TrainResult, rollout


def play(bus, *scores, tokens=1, messages=(), truncated=False, error=None, **ids):
    """One rollout for each score, which is a number, `None` or a dict of them."""
    for score in scores:
        with suppress(type(error) if error else ()), rollout(bus, **ids) as r:
            r.messages += messages
            r.tokens, r.truncated = tokens, truncated
            r.scores.update(score if isinstance(score, dict) else {"judge": score})
            if error is not None:
                raise error


def figures(bus, *prefixes):
    result = bus.emit(TrainResult()).result
    return {key: value for key, value in result.items() if key.startswith(prefixes or "")}


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
