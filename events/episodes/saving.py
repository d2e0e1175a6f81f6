"""An open episode as a checkpoint holds it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlbus.events.episodes.episode import Episode, keep_in
from rlbus.events.episodes.ledger import Ledger
from rlbus.events.episodes.stores import Record
from rlbus.utils.archive import storable
from rlbus.utils.trees import deep_copy
from rlbus.utils.types import State


def episode_state(episode: Episode, record: Record) -> State:
    """Return an episode as data. Entries of its infos that cannot be stored are left out."""
    game_id, infos = episode.env_episode_id, record.columns["infos"]
    return {
        "id": episode.id_,
        "game_id": None if game_id == episode.id_ else game_id,
        "custom_data": deep_copy(episode.custom_data),
        "agent_id": episode.agent_id,
        "policy_id": episode.policy_id,
        "return": record.episode_return,
        "length": record.steps,
        "duration_s": record.seconds,
        "observations": record.columns["observations"],
        "actions": record.columns["actions"],
        "rewards": np.array(record.columns["rewards"], float),
        "infos": [{key: value for key, value in info.items() if storable(value)} for info in infos],
    }


def reopened(data: Mapping[str, Any], ledger: Ledger, slot: int) -> Episode:
    """Undo `episode_state`, into one slot of a ledger."""
    columns: Any = {name: data[name] for name in ("observations", "actions", "infos")}
    columns["rewards"] = data["rewards"].tolist()
    ledger.restore(slot, Record(data["return"], data["length"], data["duration_s"], True, columns))
    episode = Episode(data["id"], data["agent_id"], data["game_id"], data["policy_id"])
    episode.custom_data = data["custom_data"] or {}
    keep_in(episode, ledger, slot)
    return episode
