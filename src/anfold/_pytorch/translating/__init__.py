"""Turns the calls of a path into a graph, by making them on tensors of ours."""
