"""Finds the sequences of a decoding step that can read the pages of a shared prefix together."""

from typing import Any

import numpy as np

from ._pages import PAGE_SIZE

# Attention in bundles has two more kernels than the fused step, which take as long as these keys.
_FEWEST_SAVED_KEYS = 24_000
# The rows of one tile of queries. Larger bundles would gain little, and need more workspace.
_TILE_ROWS = 16
_MOST_SEQUENCES = 8


def most_in_bundle(group: int) -> int:
    """`group` heads of queries share a head of keys."""
    return min(_TILE_ROWS // group, _MOST_SEQUENCES)


def bundles_of(pages: Any, positions: Any, most: int) -> Any:
    """For each row of `pages`, a `Bundle` of kernels/attention/problem.h. None if too few keys are
    shared. Only neighbours are compared, since requests that begin alike mostly come together.
    """
    whole = positions // PAGE_SIZE  # the newest token's page is never shared
    is_same = pages[1:] == pages[:-1]
    is_same &= np.arange(pages.shape[1]) < np.minimum(whole[1:], whole[:-1])[:, None]
    with_next = np.logical_and.accumulate(is_same, 1).sum(1) * PAGE_SIZE
    if with_next.sum() < _FEWEST_SAVED_KEYS:
        return None
    common, bundles = [*with_next.tolist(), 0, 0], np.zeros((len(pages), 3), np.int32)
    first = saved = 0
    while first < len(pages):
        count, keys = 1, common[first]
        while count < most:
            # One more joins if that saves more, and if it has no better partner in the next.
            last = first + count - 1
            joint = min(keys, common[last])
            if joint * count <= keys * (count - 1) or 2 * joint < common[last + 1]:
                break
            count, keys = count + 1, joint
        bundles[first : first + count, :2] = keys * (count > 1), first
        bundles[first, 2] = count * (count > 1)
        first, saved = first + count, saved + keys * (count - 1)
    return bundles if saved >= _FEWEST_SAVED_KEYS else None
