"""PyTorch: a pipeline and a policy as one module, and one run over several ranks."""

from rlbus.utils.extras import needs_extra

with needs_extra("torch"):
    import torch  # noqa: F401

__all__: list[str] = []
