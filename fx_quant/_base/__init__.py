"""What every other package builds on. Nothing here knows about quantization."""
