"""The trace format: reading, replay and reports."""
