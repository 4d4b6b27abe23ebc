"""Argument checks, shared types, cache validation, padding, and queries of PyTorch's state."""
