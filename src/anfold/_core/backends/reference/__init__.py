"""The NumPy backend, which the tests compare the others with."""
