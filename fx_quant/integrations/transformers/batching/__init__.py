"""transformers' continuous batching, with its own scheduler and block manager, on our blocks and attention."""
