"""A step's inputs, which the host packs into one array. Their sizes are rounded up, so that steps repeat."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.tensors import alias_at, contiguous_strides
from fx_quant.integrations.transformers.batching.pages import Group, Pages
from fx_quant.ops.cached_attention import LONGEST_CHUNK, MOST_SHARES, Run, runs_of

_FEWEST = 8  # Of any size, since Dynamo would compile again for a size of 1.


@dataclass(slots=True)
class Request:
    """One request's part of a step."""

    name: str
    tokens: list[int]
    position: int  # Of the first of those.
    carried: int  # If this is not -1, its token is still on the GPU, in this row of the last step's.
    wants_token: bool


class Sizes(NamedTuple):
    tokens: int
    requests: int
    chunks: int

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Sizes":
        counts = [len(each.tokens) for each in requests]
        return cls(sum(counts), len(counts), sum(-(-count // LONGEST_CHUNK) for count in counts if count > 1))

    def rounded(self) -> "Sizes":
        step = min(max(_power(self.tokens) // 8, 2 * _FEWEST), LONGEST_CHUNK)
        tokens = -(-self.tokens // step) * step if self.tokens > _FEWEST else _FEWEST
        # The padding is one more chunk.
        return Sizes(
            tokens,
            min(_power(self.requests), max(tokens, self.requests)),
            _power(max(self.chunks + 1, tokens // LONGEST_CHUNK * 2)),
        )

    def can_hold(self, exact: "Sizes") -> bool:
        chunks = exact.chunks + -(-(self.tokens - exact.tokens) // LONGEST_CHUNK)
        return self.tokens >= exact.tokens and self.requests >= exact.requests and self.chunks >= chunks

    def shapes(self, groups: int) -> dict[str, tuple[int, ...]]:
        """In the order in which they are packed. The table of pages follows them."""
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
            ["tokens", "positions", "carried"], (1, self.tokens)
        )
        shapes |= {"slots": (self.tokens,), "rows": (self.requests,)}
        for name, count in (("singles", self.requests + MOST_SHARES), ("chunks", self.chunks)):
            shapes[name] = count, len(Run._fields)
        for group in range(groups):
            shapes |= {f"written {group}": (self.tokens,), f"starts {group}": (self.requests + _FEWEST,)}
        return shapes


def packed(requests: Sequence[Request], sizes: Sizes, pages: Pages) -> numpy.ndarray:
    described = [(len(each.tokens), each.position, each.carried, each.wants_token) for each in requests]
    counts, firsts, carried, wants = numpy.array(described, numpy.int64).reshape(-1, 4).T
    total, ends = int(counts.sum()), counts.cumsum()
    # The padding is one more request, which has no keys.
    singles, chunks = runs_of(numpy.append(counts, sizes.tokens - total), numpy.append(firsts + counts, 0))
    owners = numpy.arange(len(requests)).repeat(counts)
    positions = numpy.arange(total) + (firsts - (ends - counts))[owners]
    tokens = numpy.fromiter(
        itertools.chain.from_iterable(each.tokens for each in requests), numpy.int64, total
    )
    parts: list[Any] = [tokens, positions, carried[owners] + 1, positions % pages.size, ends[wants > 0] - 1]
    parts, table = [*parts, singles, chunks], list[int]()
    for group in pages.groups:
        starts = _add_pages(table, group, requests, pages.size)
        written = numpy.full(sizes.tokens, group.spare)
        written[:total] = numpy.array(table, numpy.int64)[starts[owners] + positions // pages.size]
        parts += [written, starts]
    lengths = [math.prod(shape) for shape in sizes.shapes(len(pages.groups)).values()]
    array = numpy.zeros(sum(lengths) + len(table), numpy.int64)
    for start, part in zip(
        itertools.accumulate(lengths, initial=0), [*parts, numpy.array(table)], strict=True
    ):
        array[start : start + part.size] = part.ravel()
    return array


def unpacked(memory: Tensor, sizes: Sizes, groups: int, table: int) -> dict[str, Tensor]:
    """The tensors that lie in `memory` once a packed array has been copied there."""
    found, start = {}, 0
    for name, shape in (sizes.shapes(groups) | {"pages": (table,)}).items():
        found[name] = alias_at(memory, start, shape, contiguous_strides(shape), torch.int64)
        dynamo.mark_varying(found[name], (int(shape[0] == 1),))
        start += found[name].nbytes
    return found


def _add_pages(table: list[int], group: Group, requests: Sequence[Request], size: int) -> numpy.ndarray:
    """Returns, for each request, where in the table its first page is, or would be if a ring still had it."""
    starts = []
    for each in requests:
        blocks, count = group.tables[each.name], (each.position + len(each.tokens) + size - 1) // size
        dropped = max(count - group.ring, 0) if group.ring else 0
        starts.append(len(table) - dropped)
        turn = dropped and dropped % group.ring
        table += blocks[turn:] + blocks[:turn] if dropped else blocks[:count]
    return numpy.array(starts, numpy.int64)


def _power(count: int) -> int:
    return max(1 << (count - 1).bit_length(), _FEWEST)
