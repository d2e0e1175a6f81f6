"""Connectors in a row: running, editing, serving and saving them."""
