"""The passes that only a GPU runs."""
