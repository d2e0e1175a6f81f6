"""What `Checkpoint` is made of: a store on the disk, and the capturing and applying of state.

A checkpoint has format 2, and these files::

    manifest.npz    the run's id, the clock, the score, and every other file's size and checksum
    state.npz       the handlers and pipelines
    slots.npz       the open episodes, if they could be stored
    pipelines/      each source's pipeline again, as a file that loads alone
    objects/        the state of each of `objects`
    random.npz      the global generators
    user/           whatever your `save` wrote
    ranks/1/        what another rank has that differs, under the same names

Its writer locks `.lock` in the directory. The operating system holds the lock, so a kill releases
it. On a file system that has no locks, a second writer in another process is not noticed.
"""

from rlbus.checkpoints.directory import Directory, find_checkpoint, is_better
from rlbus.checkpoints.format import CheckpointError, read_checkpoint
from rlbus.checkpoints.generators import generators_kept
from rlbus.checkpoints.holders import label_of
from rlbus.checkpoints.learner import Learner
from rlbus.checkpoints.state import RunState

__all__ = [
    "CheckpointError",
    "Directory",
    "Learner",
    "RunState",
    "find_checkpoint",
    "generators_kept",
    "is_better",
    "label_of",
    "read_checkpoint",
]
