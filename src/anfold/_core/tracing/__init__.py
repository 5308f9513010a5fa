"""`jit`: record a function's ops, match them with earlier calls', and run them as programs."""
