"""The handlers that write a run down."""
