"""The bus, its subscriptions and its clock."""

from rlbus.utils.moved import moved_to

__getattr__ = moved_to("rlbus.events", "Bus")
