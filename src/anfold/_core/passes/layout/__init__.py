"""Passes that decide how each value lies in memory."""
