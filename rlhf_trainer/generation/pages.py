"""The paged KV cache: sequences hold lists of small pages, and a group holds its prompt's pages together."""

from collections import Counter
from typing import Any

from torch import Tensor

from rlhf_trainer.models.passes import Attend

PAGE = 16  # tokens
SCRATCH_PAGE = 0  # where the padding rows of a batch write


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagedCache:
    def __init__(self, pages: int) -> None:
        self._size = pages + 1
        self._free = list(range(pages, SCRATCH_PAGE, -1))
        self._holders: Counter[int] = Counter()
        self._layers: dict[int, Tensor] = {}  # [key or value, pages, PAGE, kv heads, head_dim]

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def reserve(self, tokens: int, sequences: int) -> list[list[int]]:
        """The pages of sequences that start with the same tokens. They share those that are full."""
        shared = [self._free.pop() for _ in range(tokens // PAGE)]
        tables = [list(shared) for _ in range(sequences)]
        for table in tables:
            self._holders.update(shared)
            self.grow(table, pages_for(tokens) - len(shared))
        return tables

    def grow(self, table: list[int], pages: int) -> None:
        added = [self._free.pop() for _ in range(pages)]
        self._holders.update(added)
        table += added

    def clear(self) -> None:
        self._layers.clear()

    def release(self, table: list[int]) -> None:
        self._holders.subtract(table)
        self._free += [page for page in table if not self._holders[page]]

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """A token's slot is its page times PAGE, plus its place in the page."""
        if layer not in self._layers:
            self._layers[layer] = key.new_empty(2, self._size, PAGE, *key.shape[1:])
        for stored, new in zip(self._layers[layer], (key, value), strict=True):
            stored.flatten(0, 1).index_copy_(0, slots, new)

    def decoder(self, table: Tensor, positions: Tensor) -> Attend:
        """Attention for one new token in each row of the table."""
        from rlhf_trainer.kernels.decoding import paged_attention_

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
            return paged_attention_(query, key, value, self._layers[layer], table, positions, *rest)

        return attend
