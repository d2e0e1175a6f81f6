"""A trace holds ended episodes singly or in batches, and a replay gives them in both forms."""

from rlbus.events import Bus, Episode, EpisodeEnd, EpisodeEvent, EpisodesEnded, Event


class Endings:
    """Relays events, and adds the other form of each ending if a handler asks for it by name."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._ends: list[EpisodeEnd] = []  # of the step under way

    def relay(self, event: Event) -> None:
        if isinstance(event, EpisodesEnded):
            event.announced = self._is_wanted(event, EpisodeEnd, EpisodeEvent)
            for end in _singles(event) if event.announced else ():
                self._bus.relay(end)
        elif type(event) is EpisodeEnd and self._is_wanted(event, EpisodesEnded):
            event.in_batch = True
            self._ends.append(self._bus.relay(event))
            if event.more:
                return
            event, self._ends = _batch(self._ends), []
        self._bus.relay(event)

    def _is_wanted(self, event: Event, *classes: type[Event]) -> bool:
        is_named = any(self._bus.signal(cls).all_entries() for cls in classes)
        return is_named and self._bus.needs(classes[0], event.source)


def _singles(batch: EpisodesEnded) -> list[EpisodeEnd]:
    columns = batch.slots, batch.returns, batch.lengths, batch.terminated, batch.truncated
    ends = []
    for slot, total, length, terminated, truncated in zip(
        *(c.tolist() for c in columns), strict=True
    ):
        episode = Episode.from_summary(
            episode_return=total, length=length, terminated=terminated, truncated=truncated
        )
        place = {"env_index": slot, "source": batch.source, "runner": batch.runner}
        ends.append(EpisodeEnd(episode=episode, more=True, in_batch=True, **place))
    ends[-1].more = batch.more
    return ends


def _batch(ends: list[EpisodeEnd]) -> EpisodesEnded:
    episodes, last = [end.episode for end in ends], ends[-1]
    is_game = last.episode.agent_id is not None
    return EpisodesEnded(
        slots=[end.env_index or 0 for end in ends],
        returns=[episode.get_return() for episode in episodes],
        lengths=[len(episode) for episode in episodes],
        terminated=[episode.is_terminated for episode in episodes],
        truncated=[episode.is_truncated for episode in episodes],
        announced=True,
        agent_ids=[episode.agent_id for episode in episodes] if is_game else None,
        policy_ids=[episode.policy_id for episode in episodes] if is_game else None,
        game_return=last.game_return,
        game_length=last.game_length,
        source=last.source,
        runner=last.runner,
    )
