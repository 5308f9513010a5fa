from collections.abc import Mapping, Sequence

from anfold._core.backends.arrays import Array, as_numpy, copy_from_numpy, form_of
from anfold._core.backends.reference import interpret
from anfold._core.ir.graph import Graph
from anfold._core.ops.movement import Movement


class Program:
    def __init__(self, graph: Graph, donated: Mapping[int, int]) -> None:
        self.graph, self.donated = graph, donated

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        nodes = self.graph.nodes
        if (
            len(nodes) == 1
            and not self.donated
            and isinstance(nodes[0].op, Movement)
            and self.graph.outputs == nodes[0].outputs
            and len(inputs) == 1
        ):
            (x,) = inputs
            if view := nodes[0].op.view(x.form.layout, nodes[0].sizes):
                return [Array(x.buffer, x.offset + view.offset * x.type.dtype.itemsize, form_of(x.type.dtype, view))]
        results = [copy_from_numpy(x) for x in interpret(self.graph, [as_numpy(x) for x in inputs])]
        for source, target in self.donated.items():
            as_numpy(inputs[source])[...] = as_numpy(results[target])
            results[target] = inputs[source]
        return results
