"""Builds the program for a piece, runs it, and hands its results back to PyTorch with their history."""
