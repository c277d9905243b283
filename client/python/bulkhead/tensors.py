"""Tensors in POSIX shared memory."""

from __future__ import annotations

import math
import mmap
import os
import re
import secrets
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bulkhead import stage_pb2
from bulkhead.errors import Invalid

if TYPE_CHECKING:
    import numpy

_FORMATS: dict[int, tuple[Literal["f", "B"], int]] = {
    stage_pb2.DATA_TYPE_F32: ("f", 4),
    stage_pb2.DATA_TYPE_U8: ("B", 1),
}


def _path(segment: str) -> Path:
    if not re.fullmatch(r"/[A-Za-z0-9._-]{1,200}", segment):
        raise Invalid(f"{segment!r} is not a segment's name")
    return Path("/dev/shm" + segment)


def _unlink(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        path.unlink(missing_ok=True)


class SegmentName:
    """A fresh name. Its segment is unlinked by unlink(), with the last reference, or at exit."""

    def __init__(self) -> None:
        self.text = f"/python-bulkhead-{os.getpid()}-{secrets.token_hex(8)}"
        self.unlink = weakref.finalize(self, _unlink, _path(self.text), os.getpid())


class SharedTensor:
    """A read-only mapping of an announced tensor. Nothing is copied.

    A tensor that a Worker returned, or that from_array() made, owns its segment, which goes with
    the last such tensor in it. Views of the values stay valid after that.
    """

    def __init__(self, message: stage_pb2.Tensor, owner: SegmentName | None = None) -> None:
        self.message = stage_pb2.Tensor()
        self.message.CopyFrom(message)
        self.shape = tuple(message.shape)
        self._owner = owner
        if message.dtype not in _FORMATS or not self.shape or 0 in self.shape:
            raise Invalid(f"cannot map a tensor of type {message.dtype} and shape {self.shape}")
        code, item_bytes = _FORMATS[message.dtype]
        end = message.offset + math.prod(self.shape) * item_bytes
        with _path(message.segment).open("rb") as file:
            if os.fstat(file.fileno()).st_size < end:
                raise Invalid(f"the segment {message.segment} is shorter than its tensor")
            mapping = mmap.mmap(file.fileno(), end, prot=mmap.PROT_READ)
        self.values = memoryview(mapping)[message.offset :].cast(code, self.shape)

    @classmethod
    def from_array(cls, array: Any) -> SharedTensor:
        """Copy a float32 or uint8 array, or any other such buffer, to a new segment."""
        values = memoryview(array)
        dtype = next((key for key, (code, _) in _FORMATS.items() if code == values.format), None)
        if dtype is None:
            raise Invalid(f"a tensor is float32 or uint8, not of the format {values.format!r}")
        name = SegmentName()
        descriptor = os.open(_path(name.text), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "wb") as file:  # a full /dev/shm fails a write but kills a mapping
            file.write(values if values.c_contiguous else values.tobytes())
        message = stage_pb2.Tensor(segment=name.text, shape=values.shape)
        message.dtype = dtype  # type: ignore[assignment]
        return cls(message, name)

    def numpy(self) -> numpy.ndarray:
        """A read-only view. Only this needs NumPy."""
        import numpy

        return numpy.asarray(self.values)
