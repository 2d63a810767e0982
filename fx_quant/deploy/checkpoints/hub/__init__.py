"""The quantized layouts of the Hugging Face hub."""
