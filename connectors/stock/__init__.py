"""The connectors that users pick from."""
