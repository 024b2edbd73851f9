"""Recognising a failed allocation."""

import errno
import re

import torch

# Only the caching allocators raise a type of their own. These are the words of the other allocators and libraries.
_FAILED_ALLOCATION = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|MPS backend out of memory|std::bad_alloc"
    r"|(CUDA|HIP) error: out of memory|CU(BLAS|DNN|SPARSE)_STATUS_\w*ALLOC(ATION)?_FAILED|CUFFT_ALLOC_FAILED"
)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and _FAILED_ALLOCATION.search(str(error)) is not None
