"""Gets each call of a jitted function, and finds its step in the tree or adds one."""
