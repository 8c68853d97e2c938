"""Digests that prevent tiles of different inputs, models or options from being combined."""

import hashlib
import threading
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from pointup import __version__
from pointup.errors import ModelError
from pointup.models.backends import Backend, load_backend
from pointup.models.registry import find_model, list_bundled_models

MODEL_FILE_SUFFIXES = (".json", ".safetensors")

_load_lock = threading.Lock()


class SharedModel:
    """A model for tasks. Local threads share the client's backend; each worker process loads one."""

    def __init__(self, model: str | Path, device: str, backend: Backend) -> None:
        directory = backend.model.directory.resolve()
        self.name = str(model if model in list_bundled_models() else directory)
        self.device, self.digest = device, _hash_model(directory)
        self._backend: Backend | None = backend

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_backend": None}

    def get_backend(self) -> Backend:
        with _load_lock:
            return self._backend or _load_verified_backend(self.name, self.device, self.digest)


def fingerprint_run(input_paths: Iterable[Path], model: SharedModel, *options: object) -> str:
    """Hash the inputs' contents, which can change while their names and modification times do not."""
    return _hash_values([*map(_hash_file, input_paths)], model.device, model.digest, options)


@lru_cache(maxsize=1)
def _load_verified_backend(name: str, device: str, digest: str) -> Backend:
    model = find_model(name)
    if _hash_model(model.directory) != digest:
        raise ModelError(f"{name}: a worker has another version of this model, or of pointup")
    return load_backend(model, device)


def _hash_model(directory: Path) -> str:
    paths = sorted(path for path in directory.iterdir() if path.suffix in MODEL_FILE_SUFFIXES)
    return _hash_values(__version__, [(path.name, _hash_file(path)) for path in paths])


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
