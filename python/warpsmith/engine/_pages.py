"""Who holds which page of a KV cache, and which pages can be found again by their contents."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

PAGE_SIZE = 16
# Rows that only pad a batch read and write this page, so it is never handed out.
SCRATCH = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def key_of(parent: bytes, tokens: bytes) -> bytes:
    """A page's keys and values follow from its tokens and from all before them."""
    return hashlib.blake2b(parent + tokens, digest_size=16).digest()


class PagePool:
    """A page is blank, held by sequences, or idle: free, but still findable by its key."""

    def __init__(self) -> None:
        self.size = 0
        self._holders: list[int] = []
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._keys: dict[int, bytes] = {}
        self._pages: dict[bytes, int] = {}
        self.find = self._pages.get

    @property
    def blank(self) -> int:
        return len(self._blank)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def in_use(self) -> int:
        return max(self.size - 1, 0) - self.free

    def grow(self, size: int) -> None:
        self._blank[:0] = range(size - 1, max(self.size, SCRATCH + 1) - 1, -1)
        self._holders += [0] * (size - self.size)
        self.size = max(size, self.size)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        """Here and in `give_back`, -1 stands for no page."""
        holders = self._holders
        for page in pages:
            if page >= 0:
                holders[page] += 1
                if holders[page] == 1:
                    del self._idle[page]

    def give_back(self, pages: Iterable[int]) -> None:
        holders = self._holders
        for page in pages:
            if page < 0:
                continue
            holders[page] -= 1
            if holders[page] > 0:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def label(self, page: int, key: bytes) -> None:
        """If another page has the same contents, that one keeps the key."""
        if page not in self._keys and self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def forget(self) -> None:
        self._blank += self._idle
        for known in (self._idle, self._keys, self._pages):
            known.clear()
