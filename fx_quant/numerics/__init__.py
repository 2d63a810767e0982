"""Formats, scales and the plain-torch reference of each op. Nothing here knows about graphs or Triton."""
