"""Give the memory of large requests back to the system. Only glibc needs to be asked."""

import ctypes
import gc
import platform

# From glibc's <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Just over the 256 KiB that asyncio takes and frees for every read.
_OWN_MAPPING_BYTES = 320 << 10
_KEPT_FREE_BYTES = 2 << 20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_large_blocks() -> None:
    """Once glibc has freed one large block, it takes the next ones from its heap, which seldom shrinks.

    A fixed threshold turns that off (mallopt(3), "M_MMAP_THRESHOLD").
    """
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        _glibc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)


def return_free_pages() -> None:
    """It takes milliseconds, so it is for a time when no stream is open."""
    gc.collect()  # A closed connection's layers refer to each other, and hold its TLS buffers.
    if _glibc:
        _glibc.malloc_trim(0)
