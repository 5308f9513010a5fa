"""Chooses the regions of a physical graph that become kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ops.lowered.physical import Fused, Loop, Opaque, PartialReduction
from anfold._core.ops.lowered.totals import Accumulate
from anfold._core.ops.primitives.arithmetic import Cast, LayoutLike, Recomputed
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.indexing import Gather, Scatter
from anfold._core.ops.primitives.reductions import Reduction
from anfold._core.ops.primitives.sources import Generated, is_generated
from anfold._core.passes.fusion.domains import Domain, domain_of, join, reads_in_step
from anfold._core.passes.layout.placement import reach
from anfold._core.runtime.backend import Refusal

MOST_NODES = 96  # a larger kernel takes long to compile and spills registers
MOST_OPERANDS = 24  # beyond this the hardware prefetchers lose track of the streams
MOST_COPIES = 4  # kernels that may each compute the same cheap value
MOST_RECOMPUTED = 4  # ops in a chain that is computed again rather than stored
MOST_OF_A_FUNCTION = 24  # the same for a function of one value, where arithmetic is cheap: enough for GELU in pieces
LARGE_KERNEL = 1 << 24  # points
MOST_REORDERED = 64  # kernels that one merge may move, which keeps clustering linear
SIBLING_DISTANCE = 256  # nodes between two readers of one value; merging further ones would keep results alive longer
RECOMPUTED_DISTANCE = 32  # nodes by which work may move forward if it was put off in order to save memory
LARGE_DOMAIN = 1 << 17  # points, beside which one launch more or less is nothing
WIDE_ROW = 128  # elements; a column reduction over wider rows reads memory in strides, and others should not join it


@dataclass(eq=False, slots=True)
class Region:
    """Loops that will be one kernel, or a single node that is no loop. A cheap node may be in several regions."""

    nodes: dict[Node, None]
    domain: Domain | None
    position: int  # regions sorted by this run after all that they read
    reads: dict[Value, None] = field(default_factory=dict)
    before: dict[Region, None] = field(default_factory=dict)
    after: dict[Region, None] = field(default_factory=dict)
    closed: bool = False  # it ends in a scatter or a scan
    inlined: int = 0  # how many nodes lie in those of its members that are fused already


def cluster(graph: Graph, refusals: list[Refusal], fuse: bool = True, memory_bound: bool = False) -> list[Region]:
    """Group the nodes into regions, in an order in which they can run.

    First, from the end, each pointwise node moves into its readers if it then need not be stored. Then regions merge
    with their producers, and with siblings that read the same value, wherever that is legal and worth while.

    A pointwise kernel that is fused already, such as an optimiser's update, merges only with pointwise readers of its
    results. Its producers differ from one parameter to the next, and each would make it another kernel to compile.

    A `memory_bound` device waits far longer for memory than for arithmetic. There a whole activation function is
    computed again for its gradient, and large kernels merge before small ones can come between them.
    """
    state = _Clustering(graph, refusals, memory_bound)
    state.absorb_producers(fuse)
    if fuse:
        if memory_bound:
            state.merge_with_producers(LARGE_KERNEL)
        state.merge_with_producers()
        state.merge_siblings()
    return sorted(set(state.home.values()), key=lambda region: region.position)


class _Clustering:
    def __init__(self, graph: Graph, refusals: list[Refusal], memory_bound: bool) -> None:
        self.nodes = [node for node in graph.nodes if not isinstance(node.op, Generated)]
        self.users = graph.users()
        self.kept = {value for node in self.nodes for value in _kept_operands(node)}
        self.refusals = refusals
        self.home: dict[Node, Region] = {}  # of the nodes whose results may be stored
        self.roots: dict[Region, list[Node]] = {}
        self.memory_bound = memory_bound
        # Several kernels may each compute these, whatever that costs.
        self.functions_of_one = _functions_of_one_value(self.nodes) if memory_bound else set()

    def absorb_producers(self, fuse: bool) -> None:
        hosts: dict[Node, list[Region]] = {}
        chain: dict[Node, int] = {}
        next_effect: Region | None = None  # effects outside kernels, such as another library's draws, keep their order
        for position, node in reversed(list(enumerate(self.nodes))):
            output = node.outputs[0]
            readers = self.users[output]
            regions = list({region: None for user in readers for region in hosts[user]})
            chain[node] = max([0, *map(chain.__getitem__, readers)]) + (len(regions) > 1)
            is_short = chain[node] <= (MOST_OF_A_FUNCTION if node in self.functions_of_one else MOST_RECOMPUTED)
            domains = self.domains_with(node, regions) if fuse and is_short else None
            if domains:
                for region, domain in zip(regions, domains):
                    region.nodes[node], region.domain = None, domain
                    del region.reads[output]
            else:
                region = _region_of(node, position)
                for reader in {r: None for v in node.outputs for user in self.users[v] for r in hosts[user]}:
                    region.after[reader] = reader.before[region] = None
                if isinstance(node.op, Opaque) and node.op.has_effect:
                    if next_effect:
                        region.after[next_effect] = next_effect.before[region] = None
                    next_effect = region
                self.home[node], self.roots[region], regions, chain[node] = region, [node], [region], 0
            hosts[node] = regions
            reads = {value: None for value in node.inputs if not is_generated(value)}
            for region in regions:
                region.reads.update(reads)

    def domains_with(self, node: Node, regions: list[Region]) -> list[Domain] | None:
        """The domains of `regions` once each computes `node` for itself, if all can and should."""
        loop, output = node.op, node.outputs[0]
        if not isinstance(loop, Loop) or not loop.is_pointwise or output in self.kept:
            return None
        size, own = output.type.size, domain_of(loop)
        if len(regions) > MOST_COPIES and not (self.memory_bound and _widens(node)):
            return None
        if len(regions) > 1 and node not in self.functions_of_one and not _cheaper_than_storing(node):
            return None
        for user in self.users[output]:
            if not isinstance(user.op, Loop):
                return None
            for place, value in enumerate(user.inputs):
                if value is output and (place < user.op.stored_operands or size not in (1, user.op.in_order[place])):
                    return None
        domains = []
        for region in regions:
            domain = region.domain and (region.domain if size == 1 else join(region.domain, own))
            if domain is None or len(region.nodes) >= MOST_NODES or len(region.reads) >= MOST_OPERANDS:
                return None
            domains.append(domain)
        return domains

    def merge_with_producers(self, least_points: int = 0) -> None:
        """Where one of the two has at least so many points. Only a round for all of them notes its refusals."""
        for node in self.nodes:
            if node in self.home and isinstance(node.op, Loop):
                for value in sorted(self.stored_reads(node, node.op), key=lambda v: -self.home[v.node].position):  # type: ignore[index]
                    assert value.node is not None
                    pair = self.home[value.node], self.home[node]
                    if least_points and not any(each.domain and each.domain.size >= least_points for each in pair):
                        continue
                    if (reason := self.merge(*pair)) and not least_points:
                        self.refusals.append(Refusal(_label(value.node), _label(node), node.source, reason))

    def stored_reads(self, root: Node, loop: Loop) -> list[Value]:
        """The values whose producers might join the region of `root`. For a scatter, those that make its updates."""
        region = self.home[root]
        computed = [value for value in region.reads if value.node and isinstance(value.node.op, Loop | Fused)]
        if isinstance(loop.op, Scatter):
            return [
                value for value in computed if value is not root.inputs[0] and value.type.size == loop.views[0].size
            ]
        return [] if region.closed else computed

    def merge_siblings(self) -> None:
        """Merge regions that read the same value, and those that only move a single number of the state."""
        readers: dict[Value | None, list[tuple[Node, int]]] = {}
        for region in sorted(self.roots, key=lambda region: region.position):
            if not region.closed and not region.inlined and region.domain:
                shared: list[Value | None] = [value for value in region.reads if value.type.size >= region.domain.size]
                counter = region.domain.size == 1 and not region.before
                for value in [None] if counter else shared:
                    readers.setdefault(value, []).append((self.roots[region][0], _start_of_read(region, value)))
        for value, reads in readers.items():
            for (one, start), (other, other_start) in itertools.pairwise(reads):
                first, second = sorted((self.home[one], self.home[other]), key=lambda region: region.position)
                if value is None or (second.position - first.position <= SIBLING_DISTANCE and start == other_start):
                    self.merge(first, second)

    def merge(self, first: Region, second: Region) -> str | None:
        """Make one region of two, of which `first` is the earlier, or say why not."""
        if first is second:
            return None
        if first.closed or not first.domain or not second.domain:
            return "a scatter or scan must finish before its result is read"
        domain = join(first.domain, second.domain)
        if domain is None:
            return "their loops have different shapes, or reduce different axes"
        reason = self.illegal(first, second, domain) or self.unprofitable(first, second, domain)
        shared = (v for v in second.reads if v in first.reads or self.home.get(v.node) is first)  # type: ignore[arg-type]
        reason = reason or _make_adjacent(
            first, second, max((v.type.size for v in shared), default=0) >= second.domain.size
        )
        if reason is None:
            self.unite(first, second, domain)
        return reason

    def illegal(self, first: Region, second: Region, domain: Domain) -> str | None:
        if (
            second.closed
            and first.domain
            and (first.domain.inner or domain.columns or first.domain.size != domain.size)
        ):
            return "a scatter cannot share its loops with a reduction"
        for node in second.nodes:
            for place, value in enumerate(node.inputs):
                if value.node is not None and self.home.get(value.node) is first:
                    if value in self.kept:
                        return "a term of a total is computed in its own round, to save memory"
                    if not isinstance(node.op, Loop):
                        return "a kernel that is fused already takes its operands from memory"
                    assert isinstance(value.node.op, Loop | Fused)
                    if not reads_in_step(node.op, place, value.node.op, value.type.size, domain):
                        return "it reads elements other than the one being computed"
        return None

    def unprofitable(self, first: Region, second: Region, domain: Domain) -> str | None:
        inlined = first.inlined + second.inlined
        if len(first.nodes | second.nodes) + inlined > MOST_NODES or len(first.reads | second.reads) > MOST_OPERANDS:
            return "the kernel would grow too large"
        if inlined and (domain.inner or domain.columns):
            return "an update that shares its loops with a reduction or a scatter cannot work in place"
        if second.closed and _has_check(first) and not _has_check(second):
            return "a scatter that shares its loops with a check cannot work in place"
        if second.position - first.position > RECOMPUTED_DISTANCE and any(map(_is_recomputed, second.nodes)):
            return "it is computed again so that it need not be kept"
        if any(_is_awkward(root) for root in self.roots[first]):
            return "bringing a value into another order is cheaper on its own"
        if domain.inner and domain.inner[-1][0] > WIDE_ROW and not second.closed:
            for region, other in ((first, second), (second, first)):
                assert region.domain is not None
                streams = region.domain.size == domain.size and not region.domain.inner
                if streams and not any(value.node in other.nodes for value in region.reads):
                    return "it would have to walk memory by columns"
        return None

    def unite(self, first: Region, second: Region, domain: Domain) -> None:
        second.nodes.update(first.nodes)
        second.domain = domain
        second.inlined += first.inlined
        second.reads = {value: None for value in first.reads | second.reads if value.node not in second.nodes}
        for earlier in first.before:
            del earlier.after[first]
            earlier.after[second] = second.before[earlier] = None
        for later in first.after:
            del later.before[first]
            if later is not second:
                later.before[second] = second.after[later] = None
        self.home.update(dict.fromkeys(self.roots[first], second))
        self.roots[second] += self.roots.pop(first)


def _region_of(node: Node, position: int) -> Region:
    op = node.op
    if isinstance(op, Loop):
        closed = not (op.is_pointwise or isinstance(op.op, Reduction | PartialReduction))
        return Region({node: None}, domain_of(op), position, closed=closed)
    if isinstance(op, Fused) and op.is_pointwise:
        loops = sum(isinstance(inner.op, Loop) for inner in op.body.nodes)
        return Region({node: None}, domain_of(op), position, inlined=loops)
    return Region({node: None}, None, position, closed=True)


def _kept_operands(node: Node) -> Iterable[Value]:
    op = node.op
    return itertools.compress(node.inputs, op.op.kept) if isinstance(op, Loop) and type(op.op) is Accumulate else ()


def _start_of_read(region: Region, value: Value | None) -> int:
    """Tells apart large regions that read different parts of `value`, as attention's blocks do of its mask.

    Merging those would save no reading, and would keep the operands of all of them alive at once.
    """
    loops = [(node.inputs, node.op.views) for node in region.nodes if isinstance(node.op, Loop)]
    start = next((view.offset for inputs, views in loops for x, view in zip(inputs, views) if x is value), 0)
    return start if start and region.domain and region.domain.size >= LARGE_DOMAIN else 0


def _has_check(region: Region) -> bool:
    return any(node.op.has_effect for node in region.nodes)


def _make_adjacent(first: Region, second: Region, saves_much: bool) -> str | None:
    """Renumber the regions between the two so that `second` can stand for both, or say why it cannot.

    Running other kernels early keeps their results alive longer, so it is done only for a merge that `saves_much`.
    """
    later = _reachable(first.after, lambda r: r.after, lambda r: r.position < second.position)
    if later is not None and not later:
        return None
    earlier = _reachable(second.before, lambda r: r.before, lambda r: r.position > first.position)
    if earlier is not None and not earlier:
        second.position = first.position
        return None
    if later is None or earlier is None:
        return "too much other work lies between them"
    if not later.isdisjoint(earlier):
        return "another kernel needs the one and is needed by the other"
    if not saves_much:
        return "it would save little, and other kernels would have to run early"
    order = [*sorted(earlier, key=lambda r: r.position), first, second, *sorted(later, key=lambda r: r.position)]
    for region, position in zip(order, sorted(region.position for region in order)):
        region.position = position
    return None


def _reachable(
    starts: Iterable[Region], neighbours: Callable[[Region], Iterable[Region]], between: Callable[[Region], bool]
) -> set[Region] | None:
    stack = list(filter(between, starts))
    seen = set(stack)
    while stack:
        if len(seen) > MOST_REORDERED:
            return None
        fresh = [region for region in neighbours(stack.pop()) if region not in seen and between(region)]
        seen.update(fresh)
        stack += fresh
    return seen


def _is_recomputed(node: Node) -> bool:
    return isinstance(node.op, Loop) and type(node.op.op) is Recomputed


def _is_awkward(node: Node) -> bool:
    """Whether `node` brings a value into another order, which would give all that joined it short, strided loops."""
    loop = node.op
    if isinstance(loop, Fused):
        return _is_awkward(loop.body.nodes[-1])
    if not isinstance(loop, Loop) or not isinstance(loop.op, LayoutLike) or not loop.domain:
        return False
    return loop.views[1].strides[-1] not in (0, 1)


def _label(node: Node) -> str:
    return node.op.label if isinstance(node.op, Loop | Fused) else node.op.name


def _cheaper_than_storing(node: Node) -> bool:
    """Whether computing `node` again is little work, and reads no more memory than loading it would."""
    loop, size = node.op, node.output.type.size
    assert isinstance(loop, Loop)
    if isinstance(loop.op, Gather):
        return node.inputs[0].type.size < size
    if not isinstance(loop.op, Elementwise) or loop.op.costly or loop.has_effect or _is_awkward(node):
        return False
    if isinstance(loop.op, Cast) and (source := node.inputs[0]).node and source.dtype.itemsize > loop.dtype.itemsize:
        return False  # the wider operand would be stored in its place
    full = {value for value, view in zip(node.inputs, loop.views) if reach(view) == size and not _is_light(value)}
    return len(full) <= 1


def _functions_of_one_value(nodes: Iterable[Node]) -> set[Node]:
    """The elementwise nodes that a few ops make of one stored value, which is no wider than theirs, and of numbers."""
    origins: dict[Value, tuple[Value, int]] = {}  # that value, and the longest chain of ops from it
    for node in nodes:
        loop = node.op
        if isinstance(loop, Loop) and isinstance(loop.op, Elementwise) and not loop.has_effect:
            large = [(x, size) for x, size in zip(node.inputs, loop.in_order) if x.type.size != 1]
            found = [origins.get(x, (x, 0)) for x, _ in large]
            in_step = all(size == x.type.size and not is_generated(x) for x, size in large)
            if in_step and len({origin for origin, _ in found}) == 1:
                origins[node.output] = found[0][0], 1 + max(depth for _, depth in found)
    return {
        x.node
        for x, (origin, depth) in origins.items()
        if x.node and depth <= MOST_OF_A_FUNCTION and _is_stored_anyway(origin, x)
    }


def _is_stored_anyway(origin: Value, x: Value) -> bool:
    computed = origin.node is not None and isinstance(origin.node.op, Loop)
    return not computed and origin.dtype.itemsize <= x.dtype.itemsize


def _widens(node: Node) -> bool:
    is_cast = isinstance(node.op, Loop) and isinstance(node.op.op, Cast)
    return is_cast and node.inputs[0].dtype.itemsize < node.output.dtype.itemsize


def _is_light(value: Value) -> bool:
    """Whether reading `value` costs far less memory than its size."""
    node = value.node
    gathered = node is not None and isinstance(node.op, Loop) and isinstance(node.op.op, Gather)
    return is_generated(value) or (node is not None and gathered and _cheaper_than_storing(node))
