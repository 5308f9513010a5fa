"""Errors, settings, counters and caches that every layer uses."""
