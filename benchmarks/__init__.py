"""Benchmarks, and the tools that examine the kernels without a GPU. docs/performance.md gives the method."""
