r"""Keeps track of which tokens have their keys and values in which page. It holds no tensors.

A page has room for `PAGE` consecutive tokens, and the pages form a prefix tree. A page may begin anywhere in
its parent, so a fork never copies anything: the rows on it just don't see the rest of the parent::

    [You are helpful. What is 2 + 2?] - [It is 4.]
                     \              \
                      [Say hi.]      [4]

A page that no row reads is idle. It stays for later turns, until it is the oldest and its room is needed.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..attention.tree import common_length

PAGE = 64


@dataclass(eq=False)
class Page:
    """The tokens from position `start` on.

    Attributes:
        tokens: those that other rows may share. A running row adds its own when it leaves.
        children: by their start, and then by their first token.
        writer: the path that may fill the rest of the page.
        unrun: the position and the id of each last token of a response, which has no keys yet.
        place: its index in the pool's tensors, or 0 before it has one.
    """

    parent: "Page | None"
    start: int
    generation: int
    tokens: tuple[int, ...] = ()
    children: dict[int, dict[int, list["Page"]]] = field(default_factory=dict)
    readers: int = 0
    writer: "Path | None" = None
    unrun: set[tuple[int, int]] = field(default_factory=set)
    place: int = 0


@dataclass(eq=False)
class Path:
    """The pages of one row, which have room up to position `end`."""

    pages: list[Page]
    end: int

    def spans(self) -> Iterator[tuple[Page, int]]:
        """Each page, and the position at which the row leaves it."""
        return zip(self.pages, [*(page.start for page in self.pages[1:]), self.end], strict=True)

    def slots(self, start: int, end: int) -> np.ndarray:
        """Where these positions are in the pool, as `place * PAGE + offset`."""
        parts = [
            np.arange(max(start, page.start), min(end, stop)) + (page.place * PAGE - page.start)
            for page, stop in self.spans()
            if stop > start and page.start < end
        ]
        return np.concatenate(parts)


class PageTree:
    """All pages that are in use or idle."""

    def __init__(self) -> None:
        self._root = Page(None, 0, 0)
        self.pages: dict[Page, None] = {}
        # The oldest come first. A row lets go of its last page first, so a child always precedes its parent.
        self.idle: dict[Page, None] = {}

    def matches(self, context: tuple[int, ...]) -> Iterator[tuple[Page, int]]:
        """Yield each page that the context runs through, and the position up to which the two agree.

        Rows that happened to sample the same tokens have a page each, so there can be several ways.
        """
        waiting = [self._root]
        while waiting:
            page = waiting.pop()
            own = context[page.start : page.start + len(page.tokens)]
            end = page.start + (len(own) if own == page.tokens else common_length(own, page.tokens))
            yield page, end
            for start, by_token in page.children.items():
                if start <= end and start < len(context):
                    waiting += by_token.get(context[start], ())

    def longest(self, context: tuple[int, ...]) -> tuple[Page, int]:
        """The last page of the longest prefix that is cached, and the length of that prefix."""
        return max(self.matches(context), key=lambda match: match[1])

    def take_unrun(self, context: tuple[int, ...], length: int) -> bool:
        """Whether the token after the first `length` ended a response. Each is reported once."""
        token = length, context[length] if length < len(context) else -1
        found = [page.unrun for page, end in self.matches(context) if end == length and token in page.unrun]
        for unrun in found:
            unrun.remove(token)
        return bool(found)

    def open(self, context: tuple[int, ...]) -> Path:
        """A path for this context. What was not cached gets pages, which the caller must fill."""
        page, end = self.longest(context)
        path = Path([], end)
        while page.parent is not None:
            path.pages.append(page)
            page.readers += 1
            self.idle.pop(page, None)
            page = page.parent
        path.pages.reverse()
        self.reserve(path, len(context))
        self._share(path, context)
        return path

    def reserve(self, path: Path, end: int) -> None:
        """Give the path room up to this position, in the rest of its last page if that is free."""
        while path.end < end:
            page = path.pages[-1] if path.pages else self._root
            is_free = page.writer is None and 0 < len(page.tokens) == path.end - page.start < PAGE
            if not is_free:
                path.pages.append(page := Page(page, path.end, page.generation, readers=1))
                self.pages[page] = None
            page.writer, path.end = path, page.start + PAGE

    def _share(self, path: Path, tokens: tuple[int, ...]) -> None:
        """The path's pages hold these tokens. It gives up the room that it has not used."""
        for page in list(itertools.takewhile(lambda page: page.writer is path, reversed(path.pages))):
            is_new, page.writer, page.tokens = not page.tokens, None, tokens[page.start : page.start + PAGE]
            if not page.tokens:
                del self.pages[path.pages.pop()]
            elif is_new:
                _siblings(page).append(page)
        path.end = len(tokens)

    def close(self, path: Path, tokens: tuple[int, ...]) -> None:
        """A row has ended with these tokens, of which the last was never run."""
        self._share(path, tokens[:-1])
        path.pages[-1].unrun.add((len(tokens) - 1, tokens[-1]))
        for page in reversed(path.pages):
            page.readers -= 1
            if not page.readers and page.generation == self._root.generation:
                self.idle[page] = None
            elif not page.readers:
                del self.pages[page]

    def trim(self, most: int) -> None:
        """Drop the oldest idle pages, while there are more than `most` pages in all."""
        for page in list(itertools.islice(self.idle, max(0, len(self.pages) - most))):
            del self.idle[page], self.pages[page]
            _siblings(page).remove(page)

    def forget(self) -> None:
        """Begin a new tree. The pages of running rows go as those end."""
        self.trim(0)
        self._root = Page(None, 0, self._root.generation + 1)


def _siblings(page: Page) -> list[Page]:
    assert page.parent is not None
    return page.parent.children.setdefault(page.start, {}).setdefault(page.tokens[0], [])
