"""Ops that only passes create."""
