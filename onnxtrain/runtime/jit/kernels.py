"""The loops that a step is made of."""

from collections.abc import Iterator

from onnxtrain.runtime.jit.code import Code, Place
from onnxtrain.runtime.jit.fusion import REDUCTIONS, Sweep
from onnxtrain.runtime.jit.instructions import compute, select
from onnxtrain.runtime.jit.nodes import Node, Shape

_NEUTRAL = {"add": 0.0, "maximum": -float("inf"), "minimum": float("inf")}


def sweep(code: Code, plan: Sweep) -> None:
    """Compute elementwise nodes, and perhaps reduce the last. Rows are swept in whole vectors."""
    # Loops take most of the time of compiling, so a single row or a single element gets none.
    rows = code.number(plan.shape[0]) if plan.shape[0] > 1 else None
    columns = code.number(plan.shape[1]) if plan.shape != (1, 1) else None
    reads = {node: _Rows(code, place) for node, place in plan.reads.items()}
    writes = [(_Rows(code, place), node) for place, node in plan.writes.items()]
    values = {node: code.broadcast(x.start) for node, x in reads.items() if x.is_scalar}
    last = writes[0][1]
    kind = last.kind if last.kind in REDUCTIONS and last not in reads else None
    neutral = code.literal(_NEUTRAL[last.detail]) if kind else ""

    with code.loop(rows) as row:
        starts = {node: x.row(row.index) for node, x in reads.items() if not x.is_scalar}
        values |= {
            node: code.broadcast(x) for node, x in starts.items() if not reads[node].place.step
        }
        targets = [(x.row(row.index), node) for x, node in writes]
        with code.loop(columns, code.lanes, [neutral] if kind == "across" else []) as column:
            values |= {
                node: code.load(code.at(start, column.index))
                for node, start in starts.items()
                if node not in values
            }
            for node in plan.body:
                if node.kind == "literal":
                    values[node] = code.literal(node.detail)
                elif node.kind not in REDUCTIONS:
                    values[node] = compute(code, node.kind, *(values[x] for x in node.operands))

            if kind == "across":
                inside = _first_lanes(code, code.let(f"sub i64 {columns}, {column.index}"))
                value = select(code, inside, values[last.operands[0]], neutral)
                column.carried = [compute(code, last.detail, value, *column.carried)]
            elif kind == "down":
                target = code.at(targets[0][0], column.index)
                is_first = code.let(f"icmp eq i64 {row.index}, 0")
                above = select(code, f"i1 {is_first}", neutral, code.load(target))
                code.store(target, compute(code, last.detail, values[last.operands[0]], above))
            else:
                for start, node in targets:
                    code.store(code.at(start, column.index), values[node])
        if kind == "across":
            result = _fold_lanes(code, last.detail, *column.carried)
            code.do(f"store {code.scalar} {result}, ptr {targets[0][0]}")


class _Rows:
    """Finds the rows of a matrix."""

    def __init__(self, code: Code, place: Place) -> None:
        self._code, self.place, self.start = code, place, code.pointer(place)
        self.is_scalar = not place.stride and not place.step
        self._stride = code.number(place.stride) if place.stride else None

    def row(self, index: str) -> str:
        return self._code.at(self.start, index, self._stride) if self._stride else self.start


def _first_lanes(code: Code, count: str) -> str:
    counts = code.splat("i32", code.let(f"trunc i64 {count} to i32"))
    mask = code.let(f"icmp slt {code.indices(range(code.lanes))}, {counts}")
    return f"{code.vector_of('i1')} {mask}"


def _fold_lanes(code: Code, kind: str, vector: str) -> str:
    for bit in reversed(range(code.lanes.bit_length() - 1)):
        order = code.indices([lane ^ (1 << bit) for lane in range(code.lanes)])
        swapped = code.let(f"shufflevector {code.vector} {vector}, {code.vector} poison, {order}")
        vector = compute(code, kind, vector, swapped)
    return code.let(f"extractelement {code.vector} {vector}, i64 0")


def tiles(shape: Shape, lanes: int, registers: int) -> Iterator[tuple[Shape, range]]:
    """Cut a product's columns, counted in vectors, into ranges that each have one shape of tile."""
    rows, vectors = shape[0], -(-shape[1] // lanes)
    widest = 3 if registers < 32 else 4
    narrow = vectors % widest
    # A tile of one vector loads as often as it multiplies, so two of two vectors are better.
    parts = [(widest, vectors - narrow), (narrow, narrow)]
    if narrow == 1 and vectors > widest:
        parts = [(widest, vectors - widest - 1), *([(2, 4)] if widest == 3 else [(3, 3), (2, 2)])]
    start = 0
    for width, count in parts:
        if count:
            height = min(8, rows, (registers - 1) // width - 1)
            yield (height, width), range(start, start := start + count)


def product(
    code: Code, node: Node, places: list[Place], tile: Shape, part: range, vectors: range
) -> None:
    """Compute the rows `part` of some columns of ``a @ b``, a tile of registers at a time."""
    (a, b, result), (height, width), lanes = places, tile, code.lanes
    down, along = (a.step, a.stride) if node.detail else (a.stride, a.step)
    a, b = a._replace(offset=a.offset + part.start * down), b.moved(0, vectors.start * lanes)
    result = result.moved(part.start, vectors.start * lanes)
    left, right, target = map(code.pointer, (a, b, result))
    down_a, along_a, down_b, down_result = map(code.number, (down, along, b.stride, result.stride))
    sizes = (len(part), node.operands[1].shape[0], len(vectors) * lanes, len(part) - height)
    rows, inner, columns, last_row = map(code.number, sizes)

    with code.loop(columns, width * lanes) as column, code.loop(rows, height) as row:
        # The last tile overlaps the one before it, so that it ends with the matrix.
        first = code.let(f"call i64 @llvm.smin(i64 {row.index}, i64 {last_row})")
        corner, panel = code.at(left, first, down_a), code.at(right, column.index)
        with code.loop(inner, 1, ["zeroinitializer"] * (height * width)) as k:
            in_a, in_b = code.at(corner, k.index, along_a), code.at(panel, k.index, down_b)
            ys = [code.load(code.at(in_b, j * lanes)) for j in range(width)]
            sums = iter(k.carried)
            xs = (code.broadcast(code.at(in_a, i, down_a)) for i in range(height))
            k.carried = [compute(code, "fma", x, y, next(sums)) for x in xs for y in ys]
        corner, sums = code.at(code.at(target, first, down_result), column.index), iter(k.carried)
        for start in (code.at(corner, i, down_result) for i in range(height)):
            for j in range(width):
                code.store(code.at(start, j * lanes), next(sums))


def transpose(code: Code, shape: Shape, source: Place, target: Place) -> None:
    """Write the matrix of `shape` at `target` from its transpose at `source`."""
    rows, columns, down_source, down_target = map(
        code.number, (*shape, source.stride, target.stride)
    )
    read, written = code.pointer(source), code.pointer(target)
    with code.loop(columns) as j:
        row, column = code.at(read, j.index, down_source), code.at(written, j.index)
        with code.loop(rows) as i:
            value = code.let(f"load {code.scalar}, ptr {code.at(row, i.index)}")
            code.do(f"store {code.scalar} {value}, ptr {code.at(column, i.index, down_target)}")


def fetch(code: Code, size: int, source: Place, target: Place) -> None:
    """Copy this step's vector out of a stack of them."""
    read = code.at(code.pointer(source), "%step", length := code.number(size))
    _copy(code, code.pointer(target), read, length)


def gather(
    code: Code, shape: Shape, part: range, table: Place, indices: Place, target: Place
) -> None:
    """Copy the rows `part` of this step's matrix from a table, by a stack of int64 row numbers."""
    sizes = (*shape, part.start, len(part), target.stride)
    rows, columns, start, count, stride = map(code.number, sizes)
    read, numbers, written = map(code.pointer, (table, indices, target.moved(part.start, 0)))
    first = code.let(f"add i64 {code.let(f'mul i64 %step, {rows}')}, {start}")
    numbers = code.let(f"getelementptr i64, ptr {numbers}, i64 {first}")
    with code.loop(count) as i:
        address = code.let(f"getelementptr i64, ptr {numbers}, i64 {i.index}")
        row = code.at(read, code.let(f"load i64, ptr {address}"), columns)
        _copy(code, code.at(written, i.index, stride), row, columns)


def _copy(code: Code, target: str, source: str, length: str) -> None:
    n_bytes = code.let(f"mul i64 {length}, {code.dtype.itemsize}")
    code.do(f"call void @llvm.memcpy(ptr {target}, ptr {source}, i64 {n_bytes}, i1 false)")
