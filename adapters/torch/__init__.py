"""PyTorch: a pipeline and a policy as one module, and one run over several ranks."""

from rlbus.utils.extras import needs_extra

with needs_extra("torch"):
    from rlbus.adapters.torch.distributed import Distributed
    from rlbus.adapters.torch.module import to_module

__all__ = ["Distributed", "to_module"]
