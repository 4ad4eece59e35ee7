"""File operations for a local directory or an S3 bucket, which has no directories or renames.

S3 paths are `UPath` objects. They have the methods of `Path`, and are annotated as `Path`.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, cast

from gpumeth.engine.context import enter_step_context
from gpumeth.errors import GpumethError
from gpumeth.utils.filesystem import fsync_path, is_s3_path

_NO_CACHE_OPTIONS: dict[str, Any] = {"use_listings_cache": False, "default_cache_type": "none"}


@contextmanager
def _translate_connection_errors(url: str) -> Iterator[None]:
    """Convert the errors that s3fs raises after its last retry to `GpumethError`."""
    from aiohttp import ClientError
    from botocore.exceptions import BotoCoreError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise GpumethError(
            f"Lost the connection to {url}: {str(error).rstrip('.')}. Finished work is kept; "
            "run the same command again."
        ) from error


def create_s3_path(url: str) -> Path:
    try:
        import s3fs  # noqa: F401
        from botocore.exceptions import BotoCoreError
        from upath import UPath
    except ImportError as error:
        raise GpumethError(f"{url} needs gpumeth's s3 extra. Install it.") from error
    bucket, _, name = url.partition("://")[2].strip("/").partition("/")
    if not name:
        raise GpumethError(f"{url} must name a bucket and a store, as s3://bucket/study.zarr.")
    path: Any = UPath(f"s3://{bucket}/{name}", **_NO_CACHE_OPTIONS)
    try:
        path.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{name}/", MaxKeys=1)
    except (OSError, BotoCoreError) as error:
        raise GpumethError(
            f"Cannot reach {url}: {str(error).rstrip('.')}. Check the bucket's name, the "
            "credentials and AWS_ENDPOINT_URL."
        ) from error
    enter_step_context(url, partial(_translate_connection_errors, url))
    return cast(Path, path)


def _split_s3_path(path: Any) -> tuple[Any, str]:
    return path.fs, path.path


def get_report_path(store: Path) -> Path:
    """Return the default path of the report on `store`."""
    return store.absolute().with_name(f"{store.absolute().name.removesuffix('.zarr')}.report.html")


def create_directory(path: Path) -> None:
    if not is_s3_path(path):
        path.mkdir(parents=True, exist_ok=True)


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory`, or an empty list if it does not exist."""
    try:
        return list(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    with suppress(FileNotFoundError):
        if is_s3_path(path):
            filesystem, name = _split_s3_path(path)
            if object_keys := filesystem.find(name):
                filesystem.rm(object_keys)
        elif path.is_dir():
            # A task on another host may still be adding a file. The next writer removes that.
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def move_file(source: Path, target: Path) -> None:
    """Replace `target` atomically: readers see the old file or the complete new one."""
    if is_s3_path(source):
        filesystem, name = _split_s3_path(source)
        filesystem.cp_file(name, _split_s3_path(target)[1])
        filesystem.rm_file(name)
    else:
        source.replace(target)


def sync_if_local(path: Path) -> None:
    if not is_s3_path(path):
        fsync_path(path)


def create_exclusive(path: Path, content: bytes) -> None:
    """Create `path` atomically. Raise `FileExistsError` if another process has created it."""
    if is_s3_path(path):
        filesystem, name = _split_s3_path(path)
        filesystem.pipe_file(name, content, mode="create")
        return
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        os.write(descriptor, content)
    except OSError:
        path.unlink()
        raise
    finally:
        os.close(descriptor)


def overwrite_file(path: Path, content: bytes) -> None:
    """Overwrite `path` in place. With `content` of the same size, this works on a full disk."""
    with path.open("wb" if is_s3_path(path) else "r+b") as file:
        file.write(content)


@contextmanager
def open_byte_range(path: Path, start: int, stop: int) -> Iterator[tuple[BinaryIO, int]]:
    """Yield a file containing bytes `start:stop`, and its base offset. S3 gets one request."""
    if is_s3_path(path):
        filesystem, name = _split_s3_path(path)
        yield BytesIO(filesystem.cat_file(name, start=start, end=stop)), start
    else:
        with path.open("rb") as file:
            yield file, 0


def read_byte_range(path: Path, start: int, size: int) -> bytes:
    with open_byte_range(path, start, start + size) as (file, base_offset):
        file.seek(start - base_offset)
        return file.read(size)


def check_disk_space(store_path: Path, required_bytes: int) -> None:
    if is_s3_path(store_path):
        return
    if required_bytes > (free_bytes := shutil.disk_usage(store_path).free):
        raise GpumethError(
            f"Cannot write {store_path}: this step needs {required_bytes / 1e6:,.0f} MB, and its "
            f"disk has {free_bytes / 1e6:,.0f} MB free. Free disk space, then rerun the command."
        )
