"""The manifest cache: parsed manifests, and those installed or downloaded on first use."""

import functools
import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from gpumeth.errors import GpumethError
from gpumeth.io.manifest.annotation_cache import list_installed_tables
from gpumeth.io.manifest.gene_annotation import add_gene_annotation
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.manifest.parser import PARSER_VERSION, find_coordinate_files, parse_manifest
from gpumeth.io.manifest.platforms import Platform
from gpumeth.io.manifest.published_files import PublishedFile, compute_sha256
from gpumeth.io.virtual_files import get_combined_signature
from gpumeth.utils.filesystem import get_cache_directory, open_atomic, translate_write_errors
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


def _get_install_directory() -> Path:
    return get_cache_directory() / "manifests" / "installed"


def _save_parsed_manifest(manifest: Manifest, path: Path) -> None:
    controls = manifest.controls.reset_index().to_dict("list")
    metadata = {"platform": manifest.platform, "genome": manifest.genome, "controls": controls}
    table = pa.Table.from_pandas(manifest.probes.reset_index())
    with open_atomic(path) as file:
        table = table.replace_schema_metadata({"manifest": json.dumps(metadata)})
        feather.write_feather(table, file, compression="uncompressed")


def _load_parsed_manifest(path: Path) -> Manifest:
    table = feather.read_table(path)
    metadata = json.loads(table.schema.metadata[b"manifest"])
    controls = pd.DataFrame(metadata["controls"]).astype({"control_address": "int32"})
    probes = table.to_pandas().set_index("probe_id")
    return Manifest(
        metadata["platform"], probes, controls.set_index("control_id"), metadata["genome"]
    )


def load_manifest(path: Path) -> Manifest:
    """Load a manifest, adding missing genes and islands from any installed annotation tables."""
    signature = get_combined_signature([path, *find_coordinate_files(path)])
    return _load_cached_manifest(path.absolute(), signature + json.dumps(list_installed_tables()))


@functools.lru_cache(maxsize=3)
def _load_cached_manifest(path: Path, file_signature: str) -> Manifest:
    digests = [compute_sha256(file) for file in (path, *find_coordinate_files(path))]
    key = hashlib.sha256(json.dumps([PARSER_VERSION, path.name, digests]).encode()).hexdigest()
    cache_path = get_cache_directory() / "manifests" / "parsed" / f"{key[:32]}.arrow"
    try:
        manifest = _load_parsed_manifest(cache_path)
    except (OSError, ValueError):
        manifest = parse_manifest(path)
        with suppress(GpumethError):  # the cache may be read-only
            _save_parsed_manifest(manifest, cache_path)
    manifest.source = {"file": path.name, "sha256": digests[0]}
    manifest.probes = add_gene_annotation(manifest.probes, manifest.genome, download=False)
    return manifest


def list_installed_manifests() -> dict[str, Path]:
    """Return the path of each installed manifest, by platform name."""
    directory = _get_install_directory()
    return {
        pointer_path.stem: directory / pointer_path.read_text("utf-8")
        for pointer_path in sorted(directory.glob("*.txt"))
    }


def _get_fallback_marker(platform_name: str) -> Path:
    """Return the path of a file that exists if SeSAMe's manifest is installed as the fallback."""
    return _get_install_directory() / f"{platform_name}.fallback"


def is_fallback_installed(platform_name: str) -> bool:
    return _get_fallback_marker(platform_name).exists()


def _warn_if_genome_changes(manifest: Manifest) -> None:
    previous_path = list_installed_manifests().get(manifest.platform)
    with suppress(GpumethError, OSError):  # a corrupt manifest must remain replaceable
        if previous_path and (previous := load_manifest(previous_path)).genome != manifest.genome:
            log.warning(
                f"{manifest.format_label()} replaces {previous.format_label()}, so new stores get "
                f"positions in {manifest.genome or 'no genome build'} instead of "
                f"{previous.genome or 'none'}. Existing stores keep theirs."
            )


def install_manifest(path: Path, *, is_fallback: bool = False) -> Manifest:
    """Copy a manifest into the cache and make it the default for its platform."""
    manifest = load_manifest(path)
    _warn_if_genome_changes(manifest)
    directory = Path(manifest.source["sha256"][:16])
    for source in (path, *find_coordinate_files(path)):
        with (
            open_atomic(_get_install_directory() / directory / source.name) as target,
            source.open("rb") as file,
        ):
            shutil.copyfileobj(file, target)
    marker = _get_fallback_marker(manifest.platform)
    if is_fallback:
        marker.touch()
    with open_atomic(_get_install_directory() / f"{manifest.platform}.txt") as pointer_file:
        pointer_file.write((directory / path.name).as_posix().encode())
    if not is_fallback:
        marker.unlink(missing_ok=True)
    return manifest


def _download_and_install(
    platform: Platform, files: list[PublishedFile], errors: list[str], *, is_fallback: bool = False
) -> bool:
    """Install a manifest and any companion file. A failure is appended to `errors`."""
    with tempfile.TemporaryDirectory(dir=_get_install_directory()) as directory:
        try:
            path, *_ = [file.download_to(Path(directory)) for file in files]
            if load_manifest(path).platform != platform.name:
                raise GpumethError(f"{path} is not a complete {platform.name} manifest.")
            install_manifest(path, is_fallback=is_fallback)
        except GpumethError as error:
            errors.append(str(error).replace(str(Path(directory, files[0].name)), files[0].url))
            return False
    return True


def _describe_fallback(platform: Platform, errors: list[str]) -> str:
    genome = platform.sesame_genome
    build = genome if genome == platform.genome else f"{genome}, not {platform.genome}"
    return (
        f"Using SeSAMe's {platform.name} manifest, because Illumina's is unavailable. "
        f"{' '.join(errors)} Its positions are in {build}. It has no probe sequences, which swan "
        "needs, and no genes or islands, which come from UCSC's tables instead. Illumina's is "
        f"tried again for the next new store, or by `gpumeth manifest add {platform.name}`."
    )


def _update_installed_manifest(platform: Platform) -> None:
    errors: list[str] = []
    if any(_download_and_install(platform, [file], errors) for file in platform.illumina_files):
        return
    is_fallback = bool(platform.illumina_files)
    if platform.name not in list_installed_manifests() and not _download_and_install(
        platform, platform.sesame_files, errors, is_fallback=is_fallback
    ):
        alternatives = [file.public_url for file in platform.illumina_files[:1]]
        alternatives.append(" with ".join(file.public_url for file in platform.sesame_files))
        raise GpumethError(
            f"The {platform.name} manifest is not in the cache at {get_cache_directory()} and "
            f"could not be downloaded. {' '.join(errors)} On a machine with internet access, fetch "
            f"{' or '.join(alternatives)}. Then run `gpumeth manifest add FILE` here, or pass "
            "--manifest FILE."
        )
    if is_fallback:
        log.warning(_describe_fallback(platform, errors))


def ensure_manifest(
    platform: Platform, *, retry_illumina: bool | None = None, download_annotation: bool = True
) -> Manifest:
    """Return the platform's installed manifest, downloading it if there is none.

    With `retry_illumina`, SeSAMe's is first replaced by Illumina's, if that can be downloaded.
    By default this applies only if SeSAMe's was installed as the fallback. With
    `download_annotation`, a download also fetches any missing gene and island tables.
    """

    def should_download() -> bool:
        if (path := list_installed_manifests().get(platform.name)) is None:
            return True
        if retry_illumina is None:
            return is_fallback_installed(platform.name)
        return retry_illumina and ".ordering.tsv" in path.name

    if should_download():
        directory = _get_install_directory()
        try:
            with translate_write_errors(directory):
                directory.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(directory / f"{platform.name}.lock"):
                    if should_download():
                        _update_installed_manifest(platform)
        except GpumethError as error:
            if platform.name not in list_installed_manifests():
                raise
            log.warning(_describe_fallback(platform, [str(error)]))  # the cache is read-only
        if download_annotation:
            manifest = load_manifest(list_installed_manifests()[platform.name])
            add_gene_annotation(manifest.probes, manifest.genome, download=True)
    return load_manifest(list_installed_manifests()[platform.name])
