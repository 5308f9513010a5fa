"""Optimisers' updates, each one pass over a parameter. Settings are 0-d float64 operands."""
