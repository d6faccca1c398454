"""Checks and conversions of arguments, shared by the reference and the fused ops."""
