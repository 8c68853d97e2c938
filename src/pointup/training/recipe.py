"""Loading a recipe from TOML."""

import json
import tomllib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pointup.errors import InputError
from pointup.models.registry import RECIPE_FILENAME, ModelSpec
from pointup.training.config import RECIPE_TYPES, Recipe

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"

type Tables = dict[str, Any]


def load_recipe(
    name_or_path: str | Path, initial_model: ModelSpec | None = None, changes: Sequence[Tables] = ()
) -> Recipe:
    """Merge, each overriding the last: the recipe of `initial_model`, those extended, this one, `changes`."""
    tables = reduce(_merge_tables, changes, _read_toml(name_or_path, Path()))
    if initial_model:
        tables = _merge_tables(_read_model_recipe(initial_model), tables)
    architecture = str(tables.get("architecture", "surface"))
    if architecture not in RECIPE_TYPES:
        raise InputError(
            f"{name_or_path}: unknown architecture {architecture!r}: expected {', '.join(RECIPE_TYPES)}"
        )
    if initial_model and architecture != initial_model.architecture:
        raise InputError(
            f"{name_or_path}: architecture is {architecture!r},"
            f" but that of {initial_model.directory} is {initial_model.architecture!r}"
        )
    try:
        return RECIPE_TYPES[architecture].model_validate(tables)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{name_or_path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def _read_toml(name_or_path: str | Path, directory: Path, visited: tuple[Path, ...] = ()) -> Tables:
    bundled = {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.toml"))}
    path = bundled.get(str(name_or_path), directory / name_or_path)
    if not path.is_file():
        raise InputError(
            f"unknown recipe {str(name_or_path)!r}: expected a TOML file or one of {', '.join(bundled)}"
        )
    if path.resolve() in visited:
        raise InputError(f"{path}: extends itself")
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path}: {error}") from error
    if "extends" not in tables:
        return tables
    base = _read_toml(str(tables.pop("extends")), path.parent, (*visited, path.resolve()))
    return _merge_tables(base, tables)


def _read_model_recipe(model: ModelSpec) -> Tables:
    try:
        return json.loads((model.directory / RECIPE_FILENAME).read_bytes())["recipe"]
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{model.directory / RECIPE_FILENAME} is missing or corrupt") from error


def _merge_tables(base: Tables, override: Tables) -> Tables:
    nested = {key for key in base.keys() & override.keys() if type(base[key]) is type(override[key]) is dict}
    return base | override | {key: _merge_tables(base[key], override[key]) for key in nested}
