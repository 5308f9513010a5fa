"""Ops that expand into primitives."""
