"""Callback groups, metrics, tracing and the stock training handlers."""
