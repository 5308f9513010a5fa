"""Eager mode beside PyTorch's: the bytes kept for backward, and the cost of a tiny op."""

import functools

import torch
from harness import seconds_each, workloads

import anfold

CHAIN = 100
OPS = {
    "add": lambda x, w: x + w,
    "multiply by a number": lambda x, w: x * 1.01,
    "tanh": lambda x, w: x.tanh(),
    "matmul": lambda x, w: x @ w,
    "transpose": lambda x, w: x.t(),
}


def kept_by_anfold(loss_of, held):
    loss_of().backward()  # makes the constants that all steps share
    before = anfold.memory_allocated()
    loss = loss_of()
    return anfold.memory_allocated() - before - loss.element_size()


def kept_by_pytorch(loss_of, held):
    """The storages that the graph still holds once the loss exists, except those that the user holds anyway."""
    alive = {}

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive[id(self)] = self.tensor.untyped_storage()

        def __del__(self):
            del alive[id(self)]

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        loss = loss_of()
    sizes = {storage.data_ptr(): storage.nbytes() for storage in alive.values()}
    for tensor in (*held, loss):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def kept(fw, name, frozen):
    job = workloads.build(fw, name)
    data = job.batches[0]
    if frozen:
        job.model.eval().requires_grad_(False)
        data[0].requires_grad_(True)
    count = kept_by_anfold if fw is anfold else kept_by_pytorch
    return count(lambda: job.loss(*data), [*data, *job.model.parameters(), *job.model.buffers()])


def chain(fw, op, backward):
    x, w = fw.full((4, 4), 0.25, requires_grad=True), fw.full((4, 4), 0.25)

    def run():
        y = functools.reduce(op, [w] * CHAIN, x)
        if backward:
            y.sum().backward()

    return run


if __name__ == "__main__":
    print(f"{'bytes kept for backward':32}{'Anfold':>14}{'PyTorch':>14}")
    for name, frozen in [*[(name, False) for name in workloads.WORKLOADS], ("resnet", True)]:
        ours, theirs = (kept(fw, name, frozen) for fw in (anfold, torch))
        print(f"{name + ', frozen, evaluation mode' * frozen:32}{ours:14,}{theirs:14,}  {ours / theirs:.2f}x")
    print(f"\n{'microseconds for a 4x4 op':32}{'forward':>14}{'PyTorch':>9}{'backward':>14}{'PyTorch':>9}")
    for name, op in OPS.items():
        runs = [chain(fw, op, backward) for backward in (False, True) for fw in (anfold, torch)]
        ours, theirs, our_whole, their_whole = (seconds * 1e6 / CHAIN for seconds in seconds_each(runs, budget=0.05))
        print(f"{name:32}{ours:14.1f}{theirs:9.1f}{our_whole - ours:14.1f}{their_whole - theirs:9.1f}")
