"""Attention without parameters of its own: single calls, bound steps, and their projections."""
