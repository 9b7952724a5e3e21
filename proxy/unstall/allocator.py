"""Have the C library give large blocks back to the system."""

import ctypes
import platform

# From glibc's <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Just over the 256 KiB that asyncio takes and frees for every read.
_OWN_MAPPING_BYTES = 320 << 10
_KEPT_FREE_BYTES = 2 << 20


def return_large_blocks() -> None:
    """Once glibc has freed one large block, it takes the next ones from its heap, which seldom shrinks.

    A fixed threshold turns that off (mallopt(3), "M_MMAP_THRESHOLD"). Other C libraries do not do it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
