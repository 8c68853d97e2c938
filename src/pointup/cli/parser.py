"""Click commands from annotated functions. Typer does the same, but takes 150 ms longer to start."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import click


class Argument:
    """The `Annotated` metadata of a positional argument."""

    def __init__(self, metavar: str, help: str = "") -> None:
        self.metavar, self.help = metavar, help


class Option:
    """The `Annotated` metadata of an option. `flag` defaults to the parameter's name, with hyphens."""

    def __init__(self, flag: str | None = None, *, min: int | None = None, **click_keywords: Any) -> None:
        self.flag, self.min, self.click_keywords = flag, min, click_keywords


class OrderedGroup(click.Group):
    """Lists its commands in the order of their registration."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


def build_command(function: Callable[..., None]) -> click.Command:
    """Build the command that has the name, docstring and parameters of `function`."""
    parameters = inspect.signature(function).parameters.values()
    return click.Command(
        function.__name__,
        callback=function,
        params=[*map(_build_parameter, parameters)],
        help=function.__doc__,
    )


def _build_parameter(parameter: inspect.Parameter) -> click.Parameter:
    value_type, metadata = get_args(parameter.annotation)
    if get_origin(value_type) in (Union, UnionType):  # with None
        value_type = get_args(value_type)[0]
    if is_list := get_origin(value_type) is list:
        (value_type,) = get_args(value_type)
    keywords: dict[str, Any] = {
        "type": click.Path(path_type=Path, readable=False) if value_type is Path else value_type
    }
    keywords |= {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
    if isinstance(metadata, Argument):
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, **vars(metadata), **keywords)

    flag = metadata.flag or f"--{parameter.name.replace('_', '-')}"
    if value_type is bool and not metadata.flag:
        flag += f"/--no-{flag[2:]}"
    if metadata.min is not None:
        keywords["type"] = click.IntRange(metadata.min)
    keywords |= {"is_flag": True} if value_type is bool else {"show_default": True, "multiple": is_list}
    return click.Option([flag, parameter.name], **keywords | metadata.click_keywords)
