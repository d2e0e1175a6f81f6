"""Whether a run holds anything that its last checkpoint does not."""

from rlbus.checkpoints.format import STATE, Manifest, weights_of
from rlbus.checkpoints.learner import Learner
from rlbus.events import Clock


class Baseline:
    """The last checkpoint that a run wrote or `restored`, if any, and the clock at that time."""

    def __init__(
        self, clock: Clock, manifest: Manifest | None = None, restored: bool = False
    ) -> None:
        self.manifest, self.restored = manifest, restored
        self.has_learnt = False
        self._clock, self._steps, self._results = clock, clock.steps, clock.iterations

    @property
    def had_results(self) -> bool:
        return self._results > 0

    @property
    def has_trained(self) -> bool:
        """Whether a result or an update has come since."""
        return self.has_learnt or self._clock.iterations != self._results

    @property
    def is_unmoved(self) -> bool:
        return not self.has_trained and self._clock.steps == self._steps

    def would_lose(self, learner: Learner) -> bool:
        """Tell whether a new checkpoint would lack weights that this one has."""
        return self.manifest is not None and learner.lacks(self.manifest)

    def differs(self, draft: Manifest) -> bool:
        """Tell whether a draft differs in its clock, its state or its weights."""
        if self.manifest is None or not self.is_unmoved:
            return True
        same_state = draft["files"][STATE] == self.manifest["files"][STATE]
        return not same_state or weights_of(draft) != weights_of(self.manifest)

    def has_other_weights(self, draft: Manifest) -> bool:
        """Tell whether a draft's weights are others. With none, a handler may be holding them."""
        weights = weights_of(draft)
        return self.manifest is None or not weights or weights != weights_of(self.manifest)
