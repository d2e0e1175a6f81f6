"""Runs, tables, summaries and comparisons."""
