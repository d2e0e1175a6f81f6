"""What connectors learn and remember."""
