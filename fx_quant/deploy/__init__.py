"""Compressed models, and their checkpoints."""
