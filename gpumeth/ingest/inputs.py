"""Discovery of the samples in the input paths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpumeth.errors import GpumethError
from gpumeth.io.compression import FileType, detect_file_type
from gpumeth.io.idat.pairs import add_paired_files, is_idat_name, iter_idat_files
from gpumeth.io.matrix.column_roles import DETECTION, METH, UNMETH, parse_file_name_roles
from gpumeth.io.matrix.reader import ParserConfig, TableContext
from gpumeth.io.sample_source import SampleSource
from gpumeth.io.source_discovery import InputCollection, is_data_file_name
from gpumeth.io.virtual_files import ScratchFile


@dataclass(frozen=True)
class ImportInputs:
    paths: Sequence[Path] = ()
    meth: Path | None = None
    unmeth: Path | None = None
    detection_p: Path | None = None
    prefix: str = ""
    parser_options: ParserConfig = field(default_factory=ParserConfig)


def _find_signal_files(directory: Path) -> list[Path]:
    """Return the tables named as methylated or unmethylated, or none unless both kinds exist."""
    files = [file for file in sorted(directory.iterdir()) if is_data_file_name(file.name)]
    meth_files, unmeth_files = (
        [file for file in files if parse_file_name_roles(file.name)[0] & {METH, UNMETH} == {role}]
        for role in (METH, UNMETH)
    )
    return meth_files + unmeth_files if meth_files and unmeth_files else []


def expand_input_paths(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the IDAT paths and the other paths, with directories expanded."""
    idat_paths: list[Path] = []
    explicit_idats: list[Path] = []
    other_paths: list[Path] = []
    for path in dict.fromkeys(paths):
        if path.is_dir():
            directory_idats = list(iter_idat_files(path))
            table_paths = [] if directory_idats else _find_signal_files(path)
            if not directory_idats and not table_paths:
                raise GpumethError(
                    f"{path} holds no IDAT files. Give the path of a table, or --meth and --unmeth."
                )
            idat_paths += directory_idats
            other_paths += table_paths
        elif not path.exists():
            raise GpumethError(f"{path} does not exist.")
        elif is_idat_name(path):
            explicit_idats.append(path)
        else:
            other_paths.append(path)
    return idat_paths + add_paired_files(explicit_idats), other_paths


def find_sources(
    inputs: ImportInputs, scratch: ScratchFile, thread_count: int
) -> list[SampleSource]:
    """Return a source for each sample in `inputs`. Only the headers of text tables are read."""
    if (inputs.meth is None) != (inputs.unmeth is None):
        raise GpumethError("--meth and --unmeth go together. Give both.")
    idat_paths, other_paths = expand_input_paths(inputs.paths)
    files = filter(None, (*other_paths, inputs.meth, inputs.unmeth, inputs.detection_p))
    if inputs.parser_options.sheet_name and FileType.WORKBOOK not in map(detect_file_type, files):
        raise GpumethError(
            "--sheet-name selects a worksheet, but neither --samples nor an input is a workbook."
        )
    collection = InputCollection(
        TableContext(scratch, inputs.parser_options, thread_count), [*idat_paths]
    )
    for path in other_paths:
        collection.add_file(path.absolute())
    files_by_role = {METH: inputs.meth, UNMETH: inputs.unmeth, DETECTION: inputs.detection_p}
    for role, file in files_by_role.items():
        if file:
            collection.add_file_with_role(file.absolute(), role)
    sources = collection.build_sources()
    if not sources:
        raise GpumethError(
            "Nothing to import. Give IDAT directories, a table, or --meth and --unmeth."
        )
    for source in sources:
        if re.search("[\ud800-\udfff]", str(source.file)):
            raise GpumethError(f"The path {str(source.file)!r} is not UTF-8 text. Rename it.")
        source.sample_id = inputs.prefix + source.sample_id
    return sources
