"""Passes that turn kernels into launches on planned memory."""
