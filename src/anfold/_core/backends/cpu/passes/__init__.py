"""The passes that only the CPU runs."""
