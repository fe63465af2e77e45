"""Weights and networks from other runs and tools, and for them."""
