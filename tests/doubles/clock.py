"""Sets the wall clock of the processes that are given its environment; see clock.c."""

import shutil
import struct
from pathlib import Path

from tests.doubles.nvml import BUILD


class ClockDouble:
    def __init__(self, folder, name):
        """`folder` must be one that those processes can read."""
        self._path, library = Path(folder, f"{name}.clock"), Path(folder, f"{name}.so")
        self._path.write_bytes(bytes(8))
        shutil.copy(BUILD / "clock.so", library)
        self.environment = {"LD_PRELOAD": str(library), "CLOCK_DOUBLE": str(self._path)}

    def set(self, seconds):
        with self._path.open("r+b") as file:
            file.write(struct.pack("q", seconds))
