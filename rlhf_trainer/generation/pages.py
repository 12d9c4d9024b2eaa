"""The paged KV cache: sequences hold lists of small pages, and a group holds its prompt's pages together."""

from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from rlhf_trainer.models.passes import Attend

PAGE = 16  # tokens
SCRATCH_PAGE = 0  # where the padding rows of a batch write


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def slots_of(table: list[int], start: int, stop: int) -> np.ndarray:
    """Where the tokens at these positions lie among those of all pages."""
    positions = np.arange(start, stop)
    return np.asarray(table, np.int64)[positions // PAGE] * PAGE + positions % PAGE


class PagedCache:
    def __init__(self, pages: int) -> None:
        self._size = pages + 1
        self._free = list(range(pages, SCRATCH_PAGE, -1))
        self._holders: Counter[int] = Counter()
        self._layers: dict[int, Tensor] = {}  # [key or value, pages, PAGE, kv heads, head_dim]

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def hold(self, pages: list[int]) -> list[int]:
        """A new table that starts with these pages of another."""
        self._holders.update(pages)
        return list(pages)

    def reserve(self, table: list[int], tokens: int, sequences: int) -> list[list[int]]:
        """Extends `table` into the tables of sequences that start with the same tokens. They share the full pages."""
        self.grow(table, tokens // PAGE - len(table))
        tables = [table, *(self.hold(table) for _ in range(sequences - 1))]
        for each in tables:
            self.grow(each, pages_for(tokens) - len(each))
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

    def read(self, layer: int, slots: Tensor) -> Tensor:
        return self._layers[layer].flatten(1, 2).index_select(1, slots)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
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
