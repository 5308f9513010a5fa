"""What a jitted call has put off: the tree of paths, the present piece, its deferred tensors and its gradients."""
