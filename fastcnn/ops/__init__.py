"""Registered operators with their shape inference and autograd, shared by all backends."""
