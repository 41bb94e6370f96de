"""Reads the kernel's small files, with a third of the system calls that `open` makes."""

import os
from pathlib import Path


def read(path: str | Path) -> bytes:
    descriptor, parts = os.open(path, os.O_RDONLY), []
    try:
        while part := os.read(descriptor, 2**14):
            parts.append(part)
    finally:
        os.close(descriptor)
    return b"".join(parts)
