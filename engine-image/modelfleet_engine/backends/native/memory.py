"""Owns the memory that the kernels hold pointers to, and packs weights into it."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelfleet_engine import footprint
from modelfleet_engine.backends.native.library import FORMATS, Matrix, kernels
from modelfleet_engine.errors import StartupError
from modelfleet_engine.model.checkpoint import StoredTensor


class Memory:
    def __init__(self) -> None:
        self._arrays: list[NDArray[Any]] = []

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def keep(self, array: NDArray[Any]) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def zeroed(self, size_bytes: int) -> int:
        """Aligned to a page, and resident only once it is written."""
        try:
            region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise StartupError(
                f"Can't allocate {size_bytes:,} bytes: {error}. "
                "Lower --kv-cache-memory-bytes or --max-num-batched-tokens, or give the engine more memory."
            ) from error
        return self.keep(np.frombuffer(region, np.uint8))

    def vector(self, tensor: StoredTensor) -> int:
        return self.keep(tensor.read_float32())

    def matrix(self, *parts: StoredTensor, quantization: str | None) -> Matrix:
        """Stacks the parts' rows into one packed matrix."""
        dtype, columns = parts[0].dtype, parts[0].shape[1]
        if any(part.dtype != dtype for part in parts):
            raise StartupError("The checkpoint mixes dtypes within a layer. Save it in one dtype.")
        rows = sum(part.shape[0] for part in parts)
        size_bytes = footprint.matrix_bytes(rows, columns, 4 if dtype == "F32" else 2, quantization)
        matrix = Matrix(self.zeroed(size_bytes), FORMATS[quantization or dtype], rows, columns)
        first_row = 0
        for part in parts:
            for values in part.slices():
                kernels().mf_pack(matrix, first_row, len(values), values.ctypes.data, FORMATS[dtype])
                first_row += len(values)
        return matrix
