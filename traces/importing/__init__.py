"""Other tools' logs and plain tables, read as data."""
