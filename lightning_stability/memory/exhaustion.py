"""Recognising a failed allocation."""

import errno
import re

import torch

# Only the caching allocators raise a type of their own. These are the words of the other allocators and libraries.
_WORDINGS = (
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc",
    r"(CUDA|HIP)( driver)? error: out of memory|CUDA ran out of memory|CUDA_ERROR_OUT_OF_MEMORY",
    r"(CU|HIP)(BLAS|DNN|SOLVER|SPARSE)_STATUS_\w*ALLOC(ATION)?_FAILED|(CU|HIP)FFT_ALLOC_FAILED",
    r"Triton Error \[\w+\]: .*out of memory",
    r"MPS backend out of memory|Invalid buffer size: [\d.]+ [KMG]i?B",  # MPS's limit on a single tensor
)
_FAILED_ALLOCATION = re.compile("|".join(_WORDINGS))


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and _FAILED_ALLOCATION.search(str(error)) is not None
