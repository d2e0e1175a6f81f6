"""A checkpoint's format, and gathering and restoring a run's state."""
