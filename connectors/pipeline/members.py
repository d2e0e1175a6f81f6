"""Finding and editing a pipeline's members."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, overload

from rlbus.connectors.base import HOOKS, Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.events import event_name, hooks_of

C = TypeVar("C", bound=Connector)
Key = int | str | type[Connector]


class Members:
    """The list behind a pipeline. An edit that the spaces refuse changes nothing."""

    members: tuple[Connector, ...] = ()

    def __len__(self) -> int:
        return len(self.members)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Connector]:
        return iter(self.members)

    @overload
    def __getitem__(self, key: type[C]) -> C: ...
    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    def __getitem__(self, key: Key) -> Any:
        """Return one member, by position, name or class."""
        return self.members[self._index(key)]

    def append(self, connector: Connector) -> None:
        self._edit([*self.members, connector])

    def prepend(self, connector: Connector) -> None:
        self._edit([connector, *self.members])

    def insert_before(self, key: Key, connector: Connector) -> None:
        index = self._index(key)
        self._edit([*self.members[:index], connector, *self.members[index:]])

    def insert_after(self, key: Key, connector: Connector) -> None:
        index = self._index(key) + 1
        self._edit([*self.members[:index], connector, *self.members[index:]])

    def remove(self, key: Key) -> Connector:
        """Take a member out, and return it."""
        index = self._index(key)
        removed = self.members[index]
        self._edit([*self.members[:index], *self.members[index + 1 :]])
        return removed

    def _edit(self, members: list[Connector]) -> None:
        raise NotImplementedError

    def _labels(self) -> list[str]:
        return [f"{index}:{member.name}" for index, member in enumerate(self.members)]

    def _index(self, key: Any) -> int:
        places = range(len(self.members))
        if isinstance(key, int):
            found = [key % len(places)] if -len(places) <= key < len(places) else []
        elif isinstance(key, type):
            found = [i for i in places if isinstance(self.members[i], key)]
        else:
            found = [
                i
                for i, member in enumerate(self.members)
                if key is member or key in (member.name, type(member).__name__)
            ]
        if len(found) == 1:
            return found[0]
        wanted = key.__name__ if isinstance(key, type) else repr(key)
        if found:
            raise ConnectorError(f"{wanted} matches the members at {found}; give a position")
        raise ConnectorError(f"no member {wanted} among {[m.name for m in self.members]}")


def checked_members(connectors: Iterable[Any]) -> tuple[Connector, ...]:
    if isinstance(connectors, Connector) or not isinstance(connectors, Iterable):
        raise TypeError(f"expected a list of connectors, found {connectors!r}")
    members = tuple(connectors)
    for member in members:
        if not isinstance(member, Connector):
            hint = f": pass {member.__name__}(...)" if isinstance(member, type) else ""
            raise TypeError(f"expected a Connector, found {member!r}{hint}")
        if not isinstance(member, Members):
            hooks = {f"on_{event_name(cls)}" for cls in hooks_of(member)}
            if unheard := sorted(hooks - set(HOOKS)):
                raise TypeError(
                    f"{member.name}.{unheard[0]} would never be called: a connector's hooks are "
                    f"{', '.join(HOOKS)}"
                )
    seen: set[int] = set()
    for connector in (inner for member in members for inner in member._walk()):
        if id(connector) in seen:
            raise ConnectorError(f"one {connector.name} object is in the pipeline twice; make two")
        seen.add(id(connector))
    return members
