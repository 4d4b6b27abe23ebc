"""The whole decoder loop as one operation, and the search that drives it a token at a time."""
