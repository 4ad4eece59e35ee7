"""Annotation tables in the cache: downloaded on first use, or installed on an offline node."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.io.manifest.published_files import PublishedFile
from gpumeth.utils.filesystem import (
    get_cache_directory,
    get_file_signature,
    open_atomic,
    translate_write_errors,
)

# An offline node would otherwise wait for the connect timeout in every analysis.
_RETRY_DELAY_SECONDS = 3600


def _get_directory() -> Path:
    return get_cache_directory() / "annotation"


def list_installed_tables() -> dict[str, str]:
    """Return the size and modification time of each installed table, by file name."""
    return {path.name: get_file_signature(path) for path in sorted(_get_directory().glob("*.gz"))}


def load_derived_table(key: bytes, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """Return `compute()`, cached on disk under `key`, which must cover all of its inputs."""
    path = _get_directory() / "derived" / f"{hashlib.sha256(key).hexdigest()[:32]}.arrow"
    try:
        return pd.read_feather(path)
    except (OSError, ValueError):
        table = compute()
    with suppress(GpumethError), open_atomic(path) as file:  # the cache may be read-only
        table.to_feather(file)
    return table


@dataclass(frozen=True)
class AnnotationTable:
    file: PublishedFile
    parse: Callable[[Path], pd.DataFrame]  # raises `GpumethError` for an invalid file

    @property
    def path(self) -> Path:
        return _get_directory() / self.file.name

    def install_from(self, source_path: Path) -> None:
        self.file.verify_checksum(source_path, source_path)
        self.parse(source_path)
        with open_atomic(self.path) as target, source_path.open("rb") as source:
            shutil.copyfileobj(source, target)

    def ensure_installed(self, *, retry_now: bool = False) -> Path:
        """Download the table if it is missing. Re-raise a recent failure unless `retry_now`."""
        if self.path.exists():
            return self.path
        try:
            with translate_write_errors(self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(f"{self.path}.lock"):
                    if not self.path.exists():
                        self._download_table(retry_now)
        except GpumethError as error:
            raise GpumethError(
                f"{self.file.name} is not in the cache. {error} To install it offline, save "
                f"{self.file.public_url} as {self.file.name} and run "
                f"`gpumeth manifest add {self.file.name}`."
            ) from error
        return self.path

    def _download_table(self, retry_now: bool) -> None:
        failure_path = self.path.with_suffix(".failed")
        if not retry_now and failure_path.exists():
            url, _, message = failure_path.read_text("utf-8").partition("\n")
            age_seconds = time.time() - failure_path.stat().st_mtime
            if url == self.file.url and age_seconds < _RETRY_DELAY_SECONDS:
                raise GpumethError(message)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as directory:
            try:
                self.install_from(self.file.download_to(Path(directory)))
            except GpumethError as error:
                message = str(error).replace(str(Path(directory, self.file.name)), self.file.url)
                failure_path.write_text(f"{self.file.url}\n{message}", "utf-8")
                raise GpumethError(message) from error
