"""The tensors that hold the pages' keys and values, and where in them each page lies.

A decode step multiplies whole ranges of the pool in place, so it never gathers a row's keys. For that, the
pages in use are kept at the front, sorted by how many rows read them. A page is copied only when it has to
change its range, which few do when a row joins or leaves. Place 0 takes the writes of padding rows.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from .decoder import upload
from .pages import PAGE, Page

_GROWTH = 1.5


class PagePool:
    """For each attention call of a pass, the keys and the values as `[places, key heads, PAGE, width]`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.capacity = device, 1
        self.layers: list[list[Tensor]] = []

    @property
    def page_bytes(self) -> int:
        """0 before the first pass, which shows the shapes."""
        return sum(states[0].nbytes for layer in self.layers for states in layer)

    def write(self, index: int, places: Tensor, offsets: Tensor, *given: Tensor) -> list[Tensor]:
        """Store `[tokens, key heads, width]` keys and values of an attention call. Return its tensors."""
        if index == len(self.layers):
            # Zeros, since places that are not in use are multiplied too, and must not give NaN.
            self.layers.append(
                [one.new_zeros(self.capacity, one.shape[1], PAGE, one.shape[2]) for one in given]
            )
        for states, new in zip(self.layers[index], given, strict=True):
            states[places, :, offsets] = new
        return self.layers[index]

    def arrange(self, ranges: Sequence[tuple[list[Page], int]], pages: Collection[Page], most: int) -> None:
        """Give each of `pages` a place.

        Args:
            ranges: from place 1 on, the pages that must be in each range, and its size.
            most: the pool grows ahead of need only up to so many pages.
        """
        needed = max(len(pages), sum(size for _, size in ranges))
        if needed >= self.capacity:
            self._grow(1 + max(needed, min(int(_GROWTH * needed), most)))
        places: dict[Page, int] = {}
        start = 1
        for members, size in ranges:
            _assign(places, members, range(start, start := start + size))
        _assign(places, [page for page in pages if page not in places], range(1, self.capacity))
        if moves := [(page.place, place) for page, place in places.items() if page.place not in (0, place)]:
            sources, targets = upload(np.array(moves).T.copy(), self._device)
            for layer in self.layers:
                for states in layer:
                    states.index_copy_(0, targets, states.index_select(0, sources))
        for page, place in places.items():
            page.place = place

    def _grow(self, capacity: int) -> None:
        for layer in self.layers:  # One at a time, so that the pool never exists twice.
            layer[:] = [torch.constant_pad_nd(one, [0] * 7 + [capacity - self.capacity]) for one in layer]
        self.capacity = capacity


def _assign(places: dict[Page, int], pages: list[Page], allowed: range) -> None:
    """Add a place in the range for each page, its present one if that is still free."""
    taken = set(places.values())
    places |= {page: page.place for page in pages if page.place in allowed and page.place not in taken}
    taken = set(places.values())
    free = (place for place in allowed if place not in taken)
    places |= {page: next(free) for page in pages if page not in places}
