"""Connectors as pure functions over the Array API, for `to_module` and `functional`."""
