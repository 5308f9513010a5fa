"""From a graph to a runnable program."""
