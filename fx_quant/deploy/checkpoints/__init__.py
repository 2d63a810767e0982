"""Compressed models as safetensors files. docs/checkpoints.md gives the formats."""
