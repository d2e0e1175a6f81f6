"""What a pipeline must be like, to have copies in other processes."""

from rlbus.connectors import ConnectorError, Pipeline


def refuse_unshared_state(pipeline: Pipeline) -> None:
    """Only statistics come back from the copies, so any other state that learns would be lost."""
    for member in pipeline.connectors():
        if member.training and (keys := member.state_dict().keys() - {"slots", "statistics"}):
            raise ConnectorError(
                f"each runner's {member.name} would keep its own {sorted(map(str, keys))}, which "
                "the driver's needs for checkpoints and evaluation; keep that in a RunningStats, "
                "which is pooled, or set its training to False"
            )
