"""Groups a graph's ops into the steps that fast backends have kernels for.

The list is short on purpose: a norm before linears; linears that share an input; an activation, a
gate or a residual after one; RoPE on the way into the cache or into attention.
"""

from attrs import frozen

from magnitude.graph import ops
from magnitude.graph.graph import Graph, consumers
from magnitude.graph.ops import Activation, Value
from magnitude.graph.rotary import Rotary
from magnitude.graph.state import KVCache
from magnitude.weights.tensor import Tensor


@frozen(eq=False)
class Product:
    """output = activation(gate(x)) * linear(x) + residual, each extra part being optional."""

    linear: ops.Linear
    output: Value
    gate: tuple[ops.Linear, Activation] | None = None
    residual: Value | None = None


@frozen(eq=False)
class Projection:
    """Products of one input, normalized first if `norm` is given."""

    source: Value
    norm: ops.RMSNorm | None
    products: tuple[Product, ...]

    @property
    def weights(self) -> tuple[Tensor, ...]:
        gates = [product.gate[0] for product in self.products if product.gate]
        return tuple(op.weight for op in gates + [product.linear for product in self.products])

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.source, *(p.residual for p in self.products if p.residual)

    @property
    def writes(self) -> tuple[Value, ...]:
        return tuple(product.output for product in self.products)


@frozen(eq=False)
class Store:
    """Rotates keys, then writes keys and values to the cache."""

    keys: Value
    rotary: Rotary | None
    values: Value
    cache: KVCache

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.keys, self.values

    @property
    def writes(self) -> tuple[Value, ...]:
        return ()


@frozen(eq=False)
class Attend:
    """Rotates queries, then attends to the cache."""

    queries: Value
    rotary: Rotary | None
    op: ops.Attention
    output: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.queries,)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.output,)


@frozen(eq=False)
class Single:
    """An op that runs alone."""

    value: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.value.inputs

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.value,)


Step = Projection | Store | Attend | Single


def fuse(graph: Graph) -> list[Step]:
    return _Fuser(graph).steps()


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users = consumers(graph.values)
        self.place = {value: index for index, value in enumerate(graph.values)}
        self.absorbed: set[Value] = set()

    def steps(self) -> list[Step]:
        fused: dict[Value, Step] = {}
        for value in self.graph.values:
            op = value.op
            if isinstance(op, ops.Linear) and value not in self.absorbed:
                fused[value] = self.projection(value)
            elif isinstance(op, ops.CacheWrite):
                keys, rotary = self.unrotated(value.inputs[0], op.cache)
                fused[value] = Store(keys, rotary, value.inputs[1], op.cache)
            elif isinstance(op, ops.Attention):
                fused[value] = Attend(*self.unrotated(value.inputs[0], op.cache), op, value)
        kept = (v for v in self.graph.values if v in fused or v not in self.absorbed)
        return [fused.get(value) or Single(value) for value in kept]

    def only_user(self, value: Value) -> Value | None:
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.graph.outputs.values() else None

    def unrotated(self, value: Value, cache: KVCache) -> tuple[Value, Rotary | None]:
        op = value.op
        if (
            isinstance(op, ops.Rope)
            and op.rotary.head_dim == cache.key_dim
            and self.only_user(value)
        ):
            self.absorbed.add(value)
            return value.inputs[0], op.rotary
        return value, None

    def projection(self, first: Value) -> Projection:
        source = first.inputs[0]
        linears = {u: u.op for u in self.users[source] if isinstance(u.op, ops.Linear)}
        products = [product for gate in linears if (product := self.gated(gate, linears))]
        for value, op in linears.items():
            if value not in self.absorbed:
                products.append(self.plain(value, op, first))
        norm = None
        if (
            isinstance(source.op, ops.RMSNorm)
            and source.op.gain.columns == source.width
            and len(self.users[source]) == len(linears)
            and source not in self.graph.outputs.values()
        ):
            self.absorbed.add(source)
            source, norm = source.inputs[0], source.op
        return Projection(source, norm, tuple(products))

    def gated(self, gate: Value, linears: dict[Value, ops.Linear]) -> Product | None:
        activated = self.only_user(gate)
        if not activated or not isinstance(activated.op, ops.Activate):
            return None
        output = self.only_user(activated)
        if not output or not isinstance(output.op, ops.Multiply):
            return None
        up = _other_input(output, activated)
        if up not in linears or not self.only_user(up):
            return None
        self.absorbed |= {gate, activated, up, output}
        return Product(linears[up], output, gate=(linears[gate], activated.op.function))

    def plain(self, value: Value, op: ops.Linear, first: Value) -> Product:
        self.absorbed.add(value)
        total = self.only_user(value)
        if total and isinstance(total.op, ops.Add) and total not in self.absorbed:
            residual = _other_input(total, value)
            # The step runs where its first linear stood, so the residual must exist by then.
            if self.place[residual] < self.place[first]:
                self.absorbed.add(total)
                return Product(op, total, residual=residual)
        return Product(op, value)


def _other_input(value: Value, known: Value) -> Value:
    left, right = value.inputs
    return right if left is known else left
