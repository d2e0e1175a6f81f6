"""The bus, its subscriptions and its clock."""
