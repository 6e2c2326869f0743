"""Deals statements out to the blocks of a grid, so that no block reads what another writes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from .statements import Layout, MemoryFacts, MemoryView, Statement

_MOST_REPEATED = 8192  # elements of weights that every block may rather work on whole


def _own_layout(access: MemoryView, sizes: Sequence[int], share: int, blocks: int) -> Layout | None:
    """Each block has `share` neighbouring elements of each round. None if the view reaches into another's."""
    rounds, start = divmod(access.own.offset, share * blocks)
    end, strides = start, []
    for size, stride in zip(sizes, access.own.strides, strict=True):
        if size > 1 and stride % (share * blocks):
            end += (size - 1) * stride
            strides.append(stride)
        else:
            strides.append(stride // blocks if size > 1 else 0)
    return Layout(rounds * share + start, tuple(strides)) if end < share else None


class _Splitter:
    def __init__(self, blocks: int, facts: Mapping[Hashable, MemoryFacts], written: set[Hashable]) -> None:
        self._blocks, self._facts, self._written = blocks, facts, written
        self._shares: dict[Hashable, int] = {}  # of written memory, or 0 where each block has a copy of all
        self._of_weights: set[Hashable] = {memory for memory, each in facts.items() if each.is_weight}

    def _part(
        self, access: MemoryView, dim: int | None, shares: dict[Hashable, int], is_write: bool
    ) -> MemoryView | None:
        sizes = tuple(size // self._blocks if at == dim else size for at, size in enumerate(access.sizes))
        step, own_step = (0 if dim is None else each.strides[dim] * sizes[dim] for each in (access.whole, access.own))
        part = access._replace(sizes=sizes, block_strides=(*access.block_strides, step))
        if access.memory not in self._written:
            return part
        share = shares.setdefault(access.memory, own_step)
        if not share:  # old memory would be written by one block while another still reads it
            is_safe = self._facts[access.memory].is_new and (dim is None or not is_write)
            return part._replace(own_block_strides=(*access.own_block_strides, own_step)) if is_safe else None
        is_own = own_step == share and not any(access.own_block_strides)
        own = _own_layout(access, sizes, share, self._blocks) if is_own else None
        return own and part._replace(own=own, own_block_strides=(*access.own_block_strides, 0))

    def _dims(self, statement: Statement) -> list[int | None]:
        sizes, blocks = statement.sizes, self._blocks
        dims: list[int | None] = [dim for dim, size in enumerate(sizes) if size == blocks]
        others = [dim for dim, size in enumerate(sizes) if size != blocks and size % blocks == 0]
        if all(each.memory in self._of_weights for each in statement.reads) and statement.elements <= _MOST_REPEATED:
            self._of_weights.add(statement.out.memory)
            return [*dims, None, *others]
        self._of_weights.discard(statement.out.memory)
        return [*dims, *others, None]

    def split(self, statement: Statement) -> Statement | None:
        for dim in self._dims(statement):
            shares = dict(self._shares)
            reads = [self._part(each, dim, shares, is_write=False) for each in statement.reads]
            out = self._part(statement.out, dim, shares, is_write=True)
            if out and all(reads):
                self._shares = shares
                idle_axes = (*statement.idle_axes, *[len(out.block_strides) - 1] * (dim is None))
                found = statement.with_accesses(out, [each for each in reads if each])
                return found._replace(sizes=out.sizes[: len(statement.sizes)], idle_axes=idle_axes)
        return None


def split(statements: Sequence[Statement], blocks: int, facts: Mapping[Hashable, MemoryFacts]) -> Iterator[Statement]:
    """Adds an axis of the grid, and gives what one block does, up to the first statement that cannot be split."""
    splitter = _Splitter(blocks, facts, {each.out.memory for each in statements})
    for statement in statements:
        if not (found := splitter.split(statement)):
            return
        yield found
