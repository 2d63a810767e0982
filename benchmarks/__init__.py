"""Speed measurements, on a GPU with FP8 units. Run ``python -m benchmarks --help``."""
