"""Transcripts: every message of the rollouts of a run, in a file beside its trace."""
