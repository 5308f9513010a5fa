"""Reverse-mode differentiation: the tape, its emitter and the cache of backward graphs."""
