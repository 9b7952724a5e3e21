"""Bytes in, events out: one module for each wire format. No I/O and no clock."""
