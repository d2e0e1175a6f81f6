"""Connectors in a row: running, editing, serving and saving them."""

from rlbus.connectors.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]  # version 0.1 pickled the class under this package's name
