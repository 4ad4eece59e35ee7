"""Members of tar and zip archives and workbooks. Member names are never used as disk paths."""

import io
import re
import tarfile
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO

from gpumeth.errors import GpumethError
from gpumeth.io.compression import FileType, check_compression_ratio, is_compressed, open_input
from gpumeth.io.delimited import iter_workbook_sheets
from gpumeth.io.virtual_files import (
    ScratchFile,
    SourceFile,
    VirtualFile,
    create_range_opener,
    get_combined_signature,
    get_file_size,
    is_on_disk,
    iter_chunks,
)

MAX_MEMBER_COUNT = 500_000


class _MemberValidator:
    """A validator of member names, the member count and the total size of one archive."""

    def __init__(self, archive: SourceFile) -> None:
        self._archive, self._member_count, self._total_bytes = archive, 0, 0

    def register_member(self, name: str, size: int, *, is_link: bool = False) -> str | None:
        """Validate a member and return its label, or None for a hidden file such as `._x`."""
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if is_link or ".." in parts or re.match(r"[/\\]|[A-Za-z]:[/\\]", name):
            raise GpumethError(
                f"Cannot read {self._archive}: its member {name!r} is a link or points outside the "
                "archive's root directory."
            )
        self._member_count, self._total_bytes = self._member_count + 1, self._total_bytes + size
        if self._member_count > MAX_MEMBER_COUNT:
            raise GpumethError(f"{self._archive} has over {MAX_MEMBER_COUNT:,} members, the limit.")
        check_compression_ratio(self._archive, self._total_bytes, get_file_size(self._archive))
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        return None if is_hidden else "/".join([str(self._archive), *parts])


def _list_tar_members(
    archive: SourceFile, should_include: Callable[[str], bool], scratch: ScratchFile
) -> list[VirtualFile]:
    """Return the members: byte ranges of an uncompressed file on disk, else copies in `scratch`."""
    validator, members = _MemberValidator(archive), []
    source = archive.open("rb") if is_on_disk(archive) and not is_compressed(archive) else None
    if source:
        scratch.enter_context(source)
    with open_input(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for entry in tar:
            is_link = entry.issym() or entry.islnk()
            label = validator.register_member(entry.name, entry.size, is_link=is_link)
            if not (label and entry.isfile() and not entry.issparse() and should_include(label)):
                continue
            if source:
                opener = create_range_opener(source, entry.offset_data, entry.size)
                signature = get_combined_signature([archive])
                members.append(VirtualFile(label, entry.size, signature, opener))
            elif content := tar.extractfile(entry):
                members.append(scratch.add_virtual_file(label, archive, iter_chunks(content)))
        # tarfile treats a missing or corrupt header as the end, so check for the two zero blocks.
        trailer = stream.read(2**20)
        if len(trailer) < tarfile.BLOCKSIZE or trailer.strip(b"\0"):
            raise tarfile.ReadError("no end-of-archive marker")
    return members


def _list_zip_members(
    archive: SourceFile, should_include: Callable[[str], bool], scratch: ScratchFile
) -> list[VirtualFile]:
    source = ensure_seekable(archive, scratch)
    zip_file = scratch.enter_context(zipfile.ZipFile(scratch.enter_context(source.open("rb"))))

    def open_entry(entry: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return io.BufferedReader(zip_file.open(entry))  # type: ignore[type-var]
        except RuntimeError as error:  # encryption or an unsupported compression method
            raise GpumethError(
                f"Cannot read {entry.filename} in {archive}: it is encrypted, or uses an "
                "unsupported compression method. Extract the archive and pass the files."
            ) from error

    validator, file_signature = _MemberValidator(archive), get_combined_signature([archive])
    return [
        VirtualFile(label, entry.file_size, file_signature, partial(open_entry, entry))
        for entry in zip_file.infolist()
        if (label := validator.register_member(entry.filename, entry.file_size))
        and not entry.is_dir()
        and should_include(label)
    ]


def ensure_seekable(file: SourceFile, scratch: ScratchFile) -> SourceFile:
    """Return `file` if it is uncompressed and on disk, else a decompressed copy in `scratch`."""
    if is_on_disk(file) and not is_compressed(file):
        return file
    with open_input(file) as stream:
        return scratch.add_virtual_file(str(file), file, iter_chunks(stream))


def list_archive_members(
    file: SourceFile,
    file_type: FileType,
    should_include: Callable[[str], bool],
    scratch: ScratchFile,
) -> list[VirtualFile]:
    if file_type is FileType.WORKBOOK:
        sheets = iter_workbook_sheets(file)
        return [scratch.add_virtual_file(f"{file}/{name}", file, lines) for name, lines in sheets]
    list_members = _list_tar_members if file_type is FileType.TAR else _list_zip_members
    try:
        return list_members(file, should_include, scratch)
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise GpumethError(
            f"{file} is a truncated or corrupt archive ({error}). Copy or download it again."
        ) from error
