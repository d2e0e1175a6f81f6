"""Spaces: their leaves, and how they change along a pipeline."""
