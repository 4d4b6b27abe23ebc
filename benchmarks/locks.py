"""A lock between processes, so that they prepare cases concurrently but time them one at a time on an idle machine."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def _lock_path(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


class ReadWriteLock:
    """A writer-preferring lock on an existing file. Waiting writers hold its directory, so no lock file is needed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def acquire_shared(self) -> Iterator[None]:
        with _lock_path(self._path.parent, fcntl.LOCK_EX):  # blocks while a writer waits
            pass
        with _lock_path(self._path, fcntl.LOCK_SH):
            yield

    @contextlib.contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        with _lock_path(self._path.parent, fcntl.LOCK_SH), _lock_path(self._path, fcntl.LOCK_EX):
            yield
