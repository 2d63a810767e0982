"""The weight cache. docs/weights.md says what it follows."""
