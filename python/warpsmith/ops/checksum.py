"""A private op that tells whether tensors' values have changed."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ._op import Op
from ._outputs import Output


def _reference(tensors: Sequence[Tensor]) -> Tensor:
    digest = hashlib.sha1(usedforsecurity=False)
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
    return torch.tensor(int.from_bytes(digest.digest()[:8], "little", signed=True))


# The kernel has another hash than the reference, so only results of one backend can be compared.
CHECKSUM = Op(
    "_checksum(Tensor[] tensors, *, str? variant=None) -> Tensor",
    lambda _: Output((), torch.int64),
    _reference,
    {"fused": "one read of each tensor, for many in a launch"},
)
