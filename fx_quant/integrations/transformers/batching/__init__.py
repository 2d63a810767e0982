"""transformers' continuous batching, with its own scheduler and pages, on our blocks and attention."""
