"""Atomic file output: a file is either complete or absent, and has one writer at a time."""

import hashlib
import os
import secrets
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pointup.errors import WriteError

_temporary_directories: set[Path] = set()
_lock_owners: dict[Path, int] = {}  # lock file -> identifier of the thread that holds it


def validate_output_path(path: Path, overwrite: bool, source: Path | None = None) -> None:
    """Raise WriteError if `path` is not writable, is the input `source`, or exists without `overwrite`."""
    try:
        with suppress(FileNotFoundError):
            path.stat()  # unlike `exists`, it raises for an invalid name, such as one that is too long
        if path.is_dir():
            raise WriteError(f"{path}: is a directory; expected a file name")
        if source is not None and path.exists() and source.exists() and path.samefile(source):
            raise WriteError(f"{path}: is the input; choose another name")
        validate_overwrite(path, overwrite)
        directory = path.resolve().parent
        if not directory.is_dir():
            raise WriteError(f"{path}: the directory {path.parent} does not exist")
        tempfile.TemporaryFile(dir=directory).close()  # permission bits miss ACLs and read-only mounts
    except OSError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror}") from error


def validate_overwrite(path: Path, overwrite: bool) -> None:
    """Raise WriteError if `path` exists and `overwrite` is false."""
    if path.exists() and not overwrite:
        raise WriteError(f"{path}: already exists; --overwrite replaces it")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block raises no exception.

    A file that is replaced passes on its mode and group.
    """
    output_path = path.resolve()  # a symbolic link keeps pointing at the new file
    # In a directory of its own, the temporary file can have its final name and permissions.
    with make_temporary_directory(output_path) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if output_path.exists():
            _copy_permissions(output_path, temporary_path)
        temporary_path.replace(output_path)


@contextmanager
def make_temporary_directory(path: Path) -> Iterator[Path]:
    """Yield a new hidden directory beside the output `path`, and remove it however the block ends."""
    output_path = path.resolve()
    directory = output_path.parent / f"{_get_prefix(output_path)}-{secrets.token_hex(4)}"
    _temporary_directories.add(directory)
    try:
        # On Windows, mode 0o700 sets an owner-only ACL, which a file would inherit and keep.
        directory.mkdir(0o777 if sys.platform == "win32" else 0o700)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        _temporary_directories.discard(directory)


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Reserve the output `path` for this thread, or raise WriteError at once if another run has it.

    The lock is reentrant, and the system releases it if the process dies. Temporary files that a killed run
    left for `path` are removed. Missing parent directories are created, and removed again if they stay empty.
    """
    output_path = path.resolve()
    prefix = _get_prefix(output_path)
    lock_path = output_path.parent / f"{prefix}.lock"
    if _lock_owners.get(lock_path) == threading.get_ident():
        yield
        return
    new_directories = [parent for parent in output_path.parents if not parent.exists()]
    try:
        try:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = _acquire_lock(lock_path)
        except OSError as error:
            raise WriteError(f"{path}: cannot be written: {error.strerror}") from error
        if descriptor is None:
            raise WriteError(f"{path}: another run is writing this file; wait for it or choose another name")
        try:
            _lock_owners[lock_path] = threading.get_ident()
            for stale_directory in output_path.parent.glob(f"{prefix}-*"):
                if stale_directory not in _temporary_directories:
                    shutil.rmtree(stale_directory, ignore_errors=True)
            yield
        finally:
            _lock_owners.pop(lock_path, None)
            with suppress(OSError):
                lock_path.unlink()
            os.close(descriptor)
    finally:
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()


def remove_temporary_files() -> None:
    """Remove this process's temporary and lock files, from any thread, before it exits without unwinding."""
    for directory in list(_temporary_directories):
        shutil.rmtree(directory, ignore_errors=True)
    for lock_path in list(_lock_owners):
        with suppress(OSError):
            lock_path.unlink()


def _get_prefix(output_path: Path) -> str:
    """Return the prefix of the hidden files for `output_path`: a hash, as its name may be at the limit."""
    return f".pointup-{hashlib.sha256(os.fsencode(os.path.normcase(output_path.name))).hexdigest()[:12]}"


def _copy_permissions(input_path: Path, output_path: Path) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # only a member of the group may assign it
            os.chown(output_path, -1, input_path.stat().st_gid)
    with suppress(PermissionError):  # FAT and some network file systems have no modes
        shutil.copymode(input_path, output_path)


def _acquire_lock(lock_path: Path) -> int | None:
    """Return a descriptor that holds the lock until it is closed, or None if the lock is taken."""
    if sys.platform == "win32":
        try:  # the system deletes the file with its last handle
            return os.open(lock_path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            return None
    import fcntl

    while True:
        descriptor = os.open(lock_path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        except OSError:  # a file system without locks: the output is still replaced atomically
            return descriptor
        with suppress(FileNotFoundError):  # the previous holder may have removed the file that was opened
            if os.path.samestat(os.fstat(descriptor), lock_path.stat()):
                return descriptor
        os.close(descriptor)
