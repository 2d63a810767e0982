"""Matchers: each recognizes one kind of computation, however the model spelled it, and changes nothing."""
