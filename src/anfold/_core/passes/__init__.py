"""Passes from graph to graph, and from graph to an ordered plan of launches."""
