"""The graph IR: types, ops, graphs and the emitter that rules are written against."""
