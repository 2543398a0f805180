"""A kernel's parameters, and the checks that turn Python arguments into their bytes."""

import ctypes
import enum
import math
import numbers
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._checks import BadArgument

TABLE_NAME = "warpsmith_signature"
_ADDRESS = struct.Struct("Q")


class Kind(enum.IntEnum):
    """As in csrc/jit/signature.cuh."""

    OTHER = 0
    BOOL = 1
    CHAR = 2
    SIGNED = 3
    UNSIGNED = 4
    FLOAT = 5
    BFLOAT = 6
    FLOAT8_E4M3 = 7
    FLOAT8_E5M2 = 8


_DTYPES = {
    (Kind.BOOL, 1): torch.bool,
    (Kind.CHAR, 1): torch.int8,
    **{(Kind.SIGNED, t.itemsize): t for t in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{
        (Kind.UNSIGNED, t.itemsize): t
        for t in (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
    },
    **{(Kind.FLOAT, t.itemsize): t for t in (torch.float16, torch.float32, torch.float64)},
    (Kind.BFLOAT, 2): torch.bfloat16,
    (Kind.FLOAT8_E4M3, 1): torch.float8_e4m3fn,
    (Kind.FLOAT8_E5M2, 1): torch.float8_e5m2,
}


class DTypeError(TypeError):
    """A tensor's dtype is not the one that the kernel's pointer has."""


class Strided(NamedTuple):
    tensor: Tensor


def strided(tensor: Tensor) -> Strided:
    """Lets a tensor that is not contiguous through to a kernel that is given its strides."""
    return Strided(tensor)


def tensor_in(argument: object) -> Tensor | None:
    inner = argument.tensor if isinstance(argument, Strided) else argument
    return inner if isinstance(inner, Tensor) else None


def _type_of(value: object) -> str:
    return f"is of type {type(value).__name__}"


@dataclass(frozen=True)
class Parameter:
    """For a pointer, the fields before `is_pointer` describe what it points to."""

    name: str
    kind: int
    scalar_bytes: int
    size: int
    alignment: int
    is_pointer: int
    is_const: int

    @cached_property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get((Kind(self.kind), self.scalar_bytes))

    @cached_property
    def _accepted_dtypes(self) -> tuple[torch.dtype | None, ...]:
        """All of them if empty."""
        if self.kind == Kind.CHAR:
            return (torch.int8, torch.uint8, torch.bool)
        is_unsigned, is_pair = self.kind == Kind.UNSIGNED, self.size == 2 * self.scalar_bytes
        if is_unsigned and self.size == self.scalar_bytes:
            # PyTorch's masks are bool, and its wider unsigned types have few ops.
            return (self.dtype, torch.bool if self.size == 1 else _DTYPES[Kind.SIGNED, self.size])
        if self.dtype in (torch.float32, torch.float64) and is_pair:
            return (self.dtype, self.dtype.to_complex())
        # Kernels move any data as int4 or uint4.
        is_raw = self.dtype in (torch.int32, torch.uint32) and self.size == 16
        return () if self.dtype is None or is_raw else (self.dtype,)

    def pack(self, value: Any) -> bytes:
        if self.is_pointer:
            return _ADDRESS.pack(0 if value is None else self._address(value))
        if self.dtype is None:
            return self._struct(value)
        lanes = self.size // self.scalar_bytes
        if lanes == 1:
            return self._scalar(value, self.dtype)
        if not isinstance(value, Sequence) or len(value) != lanes:
            raise BadArgument(TypeError, self.name, f"is {value!r}", f"{lanes} numbers")
        return b"".join(self._scalar(lane, self.dtype) for lane in value)

    def _address(self, value: object) -> int:
        tensor = tensor_in(value)
        if tensor is None:
            raise BadArgument(TypeError, self.name, _type_of(value), "a tensor, or None")
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_wrapper or tensor.layout != torch.strided or tensor.is_nested:
            raise BadArgument(TypeError, self.name, "is a special kind of tensor", "a dense one")
        if self._accepted_dtypes and tensor.dtype not in self._accepted_dtypes:
            wanted = f"{self.dtype}, which the kernel's pointer has"
            raise BadArgument(DTypeError, self.name, f"has dtype {tensor.dtype}", wanted)
        if tensor is value and not tensor.is_contiguous():
            came = f"has shape {tuple(tensor.shape)} and strides {tensor.stride()}"
            wanted = "a contiguous tensor, or jit.strided(tensor) if the kernel takes strides"
            raise BadArgument(ValueError, self.name, came, wanted)
        if tensor.is_neg() or tensor.is_conj():
            wanted = "tensor.resolve_neg().resolve_conj()"
            raise BadArgument(ValueError, self.name, "is negated or conjugated lazily", wanted)
        address = tensor.data_ptr()
        if address % self.alignment:
            came = f"begins {address % self.alignment} bytes past a boundary of {self.alignment}"
            raise BadArgument(ValueError, self.name, came, "an aligned tensor, such as its clone")
        return address

    def _struct(self, value: object) -> bytes:
        wanted = f"a ctypes.Structure or bytes, of {self.size} bytes"
        if not isinstance(value, bytes | ctypes.Structure | ctypes.Array):
            raise BadArgument(TypeError, self.name, _type_of(value), wanted)
        if len(data := bytes(value)) != self.size:
            raise BadArgument(ValueError, self.name, f"has {len(data)} bytes", wanted)
        return data

    def _scalar(self, value: Any, dtype: torch.dtype) -> bytes:
        if dtype.is_floating_point:
            return self._float(value, dtype)
        if not isinstance(value, numbers.Integral):
            raise BadArgument(TypeError, self.name, _type_of(value), "an integer")
        is_signed = dtype.is_signed
        values = 2 if dtype == torch.bool else 256**self.scalar_bytes
        least = -values // 2 if is_signed else 0
        if not least <= int(value) < least + values:
            wanted = f"{least} to {least + values - 1}, or a wider parameter"
            raise BadArgument(OverflowError, self.name, f"is {value}", wanted)
        return int(value).to_bytes(self.scalar_bytes, "little", signed=is_signed)

    def _float(self, value: Any, dtype: torch.dtype) -> bytes:
        if not isinstance(value, numbers.Real):
            raise BadArgument(TypeError, self.name, _type_of(value), "a number")
        if torch.finfo(dtype).max < abs(float(value)) < math.inf:
            raise BadArgument(OverflowError, self.name, f"is {value}", f"one that fits {dtype}")
        if self.kind == Kind.FLOAT:
            return struct.pack({2: "e", 4: "f", 8: "d"}[self.scalar_bytes], value)
        return bytes(
            torch.tensor([float(value)], dtype=dtype, device="cpu").view(torch.uint8).tolist()
        )


def _declared_names(source: str, kernel: str, count: int) -> list[str]:
    """For messages only, so a declaration that a macro hides costs nothing but the names."""
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", " ", source)
    plain = re.escape(kernel.partition("<")[0].rpartition("::")[2].strip())
    found = re.search(rf"__global__[^;{{]*?\b{plain}\s*\(([^()]*)\)", code)
    declarations = re.sub(r"<[^<>]*>|\[[^]]*\]|=[^,]*", "", found[1]).split(",") if found else []
    names = [re.findall(r"[\s*](\w+)$", declaration.strip()) for declaration in declarations]
    if len(names) == count and all(names):
        return [name for (name,) in names]
    return [f"argument {index}" for index in range(count)]


def read_signature(ptx: str, source: str, kernel: str) -> tuple[Parameter, ...]:
    """From the table that signature.cuh made. PTX leaves out an array's last zeros."""
    table = re.search(rf"{TABLE_NAME}\[(\d+)\](?: = \{{([^}}]*)\}})?", ptx)
    assert table is not None
    data = bytes(map(int, re.findall(r"\d+", table[2] or ""))).ljust(int(table[1]), b"\0")
    count = int.from_bytes(data[:4], "little")
    rows = struct.iter_unpack("6I", data[4:])
    return tuple(
        Parameter(name, *row)
        for name, row in zip(_declared_names(source, kernel, count), rows, strict=False)
    )
