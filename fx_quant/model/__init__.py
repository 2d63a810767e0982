"""A model's layers: their names, their compressed storage, which recipe each gets, and the report."""
