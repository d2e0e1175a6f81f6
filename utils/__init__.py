"""Schedules, and small numeric and container helpers."""
