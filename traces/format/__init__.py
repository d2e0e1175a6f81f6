"""Writing and reading a trace's lines."""
