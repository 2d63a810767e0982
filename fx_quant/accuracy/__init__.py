"""What a config costs in accuracy, and how to lower that."""
