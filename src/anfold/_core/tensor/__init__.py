"""The `Tensor` handle, its storage and views, promotion, and the dispatch that every function goes through."""
