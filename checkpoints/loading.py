"""Loading states into their holders: in the containers that they had, and into all or none."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rlbus.checkpoints.format import CheckpointError
from rlbus.checkpoints.holders import is_pipeline, is_sharded, label_of, present_state
from rlbus.events import StreamHandler
from rlbus.utils import arrays
from rlbus.utils.archive import LAZY
from rlbus.utils.trees import is_container, leaves, map_leaves

Load = Callable[..., None]


@contextmanager
def all_or_none(path: Path) -> Iterator[Load]:
    """Give `load(holder, state, name, **options)`. If the block raises, every load is undone.

    With `is_sure=True`, neither that load nor a later one can fail, so no copy is kept.
    """
    with ExitStack() as undo:

        def load(
            holder: Any, state: Any, name: str | None = None, is_sure: bool = False, **options: Any
        ) -> None:
            keeper = holder.optim if is_sharded(holder) else holder
            live = present_state(keeper)
            named = _named_in(live)
            tensors = list(filter(arrays.is_tensor, leaves(live, is_container)))
            lazy = list(filter(arrays.is_lazy, tensors))
            own = [one for one in tensors if not arrays.is_lazy(one)]

            def put(holder: Any, state: Any) -> None:
                with arrays.editing(own):  # what inference mode made can be loaded only under it
                    holder.load_state_dict(state, **options)

            if is_pipeline(holder):  # a load freezes what was frozen, and thaws nothing
                for member in holder.connectors():
                    undo.callback(setattr, member, "training", member.training)
            if keeper is not holder:
                undo.callback(setattr, holder, "param_groups", holder.param_groups)
            if isinstance(holder, StreamHandler):
                undo.callback(put, holder, live)
            elif live is not None and not is_sure:  # a user's state may be its live containers
                with arrays.editing(own):
                    before = _like(map_leaves(_copied, live, branch=is_container), live, named)
                undo.callback(put, keeper, before)
            for one in lazy:
                undo.callback(arrays.make_lazy, one, type(one))
            try:
                put(holder, _like(state, live if keeper is holder else None, named))
            except Exception as error:
                raise CheckpointError(
                    f"{name or label_of(holder)} refused its state "
                    f"({type(error).__name__}: {error})"
                ) from error

        try:
            yield load
        except CheckpointError as error:
            raise CheckpointError(f"cannot restore {path}: {error}") from error.__cause__
        undo.pop_all()


def is_sure_to_load(holder: Any, state: Any) -> bool:
    """Tell whether this is a torch module that loads as usual, and has just these tensors."""
    torch = sys.modules.get("torch")
    method = getattr(holder.load_state_dict, "__func__", None)
    if torch is None or method is not torch.nn.Module.load_state_dict:
        return False
    live = present_state(holder)
    if not isinstance(state, dict) or live is None or live.keys() != state.keys():
        return False
    return all(
        type(one) is type(state[key]) is torch.Tensor
        and (one.shape, one.dtype) == (state[key].shape, state[key].dtype)
        and one.is_contiguous()
        for key, one in live.items()
    )


def _copied(leaf: Any) -> Any:
    if arrays.is_lazy(leaf):
        return LAZY
    return arrays.copy(leaf) if arrays.is_tensor(leaf) else copy.deepcopy(leaf)


def _like(saved: Any, live: Any, named: Mapping[Any, Any]) -> Any:
    """Return a state in the containers that the live one has in the same places."""
    if saved is LAZY:
        return live
    if isinstance(saved, dict):
        return _mapping_like(saved, live if isinstance(live, Mapping) else {}, named)
    if not isinstance(saved, list | tuple | deque):
        return arrays.on_card_of(saved, live) if arrays.is_tensor(saved) else saved
    beside = iter(live if isinstance(live, list | tuple | deque) else ())
    items = [_like(item, next(beside, None), named) for item in saved]
    if isinstance(saved, deque):
        return deque(items, saved.maxlen)
    if isinstance(saved, list):
        return _refilled(live, items) if isinstance(live, list) else items
    ours, theirs = getattr(live, "_fields", None), getattr(saved, "_fields", None)
    if theirs is not None and theirs != ours:  # as in a buffer that starts empty
        return named.get((type(saved).__name__, theirs), type(saved))._make(items)
    if ours is not None and len(ours) == len(items):
        return live._make(items)
    return type(live)(items) if ours is None and isinstance(live, tuple) else tuple(items)


def _mapping_like(saved: dict[Any, Any], live: Mapping[Any, Any], named: Mapping[Any, Any]) -> Any:
    if len(saved) == len(live) and saved.keys() != live.keys():
        ours, theirs = _plain_keys(live), _plain_keys(saved)
        if ours.keys() == theirs.keys() and len(ours) == len(saved):
            saved = {ours[plain]: saved[key] for plain, key in theirs.items()}
    items = {key: _like(item, live.get(key), named) for key, item in saved.items()}
    if not isinstance(live, dict):
        with suppress(TypeError):
            return type(live)(items)  # type: ignore[call-arg]
    # A torch module notes its layers' versions on its dict, and without them loads as old.
    return _refilled(live if isinstance(live, dict) and type(live) is not dict else saved, items)


def _refilled(container: Any, items: Any) -> Any:
    """Return the items in a copy of this list or dict, which has its class and attributes."""
    if type(container) is type(items):
        return items
    try:
        twin = copy.copy(container)
        twin.clear()
    except (TypeError, AttributeError):  # it is frozen
        return type(container)(items)
    (twin.extend if isinstance(twin, list) else twin.update)(items)
    return twin


def _plain_keys(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the keys by their names without what `torch.compile` and DDP add to them."""
    if not all(isinstance(key, str) for key in state):
        return {key: key for key in state}
    keys = {key.replace("_orig_mod.", ""): key for key in state}
    if all(name.startswith("module.") for name in keys):
        return {name.removeprefix("module."): key for name, key in keys.items()}
    return keys


def _named_in(node: Any) -> dict[Any, Any]:
    """Return the classes of the named tuples in a state, by name and fields."""
    found = {}
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        found[type(node).__name__, node._fields] = type(node)
    if isinstance(node, Mapping | list | tuple | deque):
        for item in node.values() if isinstance(node, Mapping) else node:
            found |= _named_in(item)
    return found
