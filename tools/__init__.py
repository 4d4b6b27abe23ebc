"""Checks and reports for the kernels and their host code. They import benchmarks/, which never imports them."""
