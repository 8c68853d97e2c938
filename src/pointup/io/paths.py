"""Input and output paths of a job on files or directories."""

import tempfile
from contextlib import suppress
from pathlib import Path

from pointup.errors import ReadError, WriteError
from pointup.io.registry import get_writable_name, is_cloud_file, validate_output


def list_files(root: Path) -> list[Path]:
    """List the files under the directory `root` recursively, except hidden ones. A file lists itself."""
    if not root.is_dir():
        return [root]
    paths = (path for path in sorted(root.rglob("*")) if path.is_file())
    return [path for path in paths if not any(part[0] == "." for part in path.relative_to(root).parts)]


def pair_files(input_root: Path, output_root: Path, overwrite: bool) -> list[tuple[Path, Path]]:
    """Pair each input file with its validated output path. A directory tree is mirrored in `output_root`."""
    if not input_root.exists():
        raise ReadError(f"{input_root}: no such file or directory")
    if not input_root.is_dir():
        validate_output(output_root, overwrite=overwrite, source=input_root)
        return [(input_root, output_root)]

    input_by_output: dict[Path, Path] = {}
    resolved_input, resolved_output = input_root.resolve(), output_root.resolve()
    for input_path in filter(is_cloud_file, list_files(input_root)):
        relative_path = input_path.relative_to(input_root)
        if (
            resolved_input in resolved_output.parents
            and resolved_output in (resolved_input / relative_path).parents
        ):
            continue  # the output of an earlier run into a subdirectory
        output_path = output_root / relative_path.with_name(get_writable_name(input_path.name))
        if (other_path := input_by_output.setdefault(output_path, input_path)) != input_path:
            raise WriteError(f"{other_path} and {input_path} would both be written to {output_path}")
    if not input_by_output:
        raise ReadError(f"{input_root}: the directory holds no point cloud files")
    resolved_inputs = {input_path.resolve() for input_path in input_by_output.values()}
    for output_path, input_path in input_by_output.items():
        if output_path.resolve() in resolved_inputs:
            raise WriteError(f"{output_path}: is the input; choose another directory")
        if output_path.parent.is_dir():
            validate_output(output_path, overwrite=overwrite, source=input_path)
        else:
            _validate_new_directory(output_path.parent)
    return [(input_path, output_path) for output_path, input_path in input_by_output.items()]


def _validate_new_directory(directory: Path) -> None:
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise WriteError(f"{ancestor}: is a file; an input directory requires an output directory")
    try:
        with suppress(FileNotFoundError):
            directory.stat()  # raises for an invalid name
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise WriteError(f"{directory}: cannot be created: {error.strerror}") from error
