"""Drop-in replacements for PyTorch modules."""
