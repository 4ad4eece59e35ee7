"""Compressed stores, wide shards, and stores on a real S3 server."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import numpy as np
import pytest
import s3fs
import xarray as xr
from botocore.exceptions import EndpointConnectionError

import gpumeth
from fake_geo import FakeGeoSite, SimulatedArrays
from gpumeth import figures
from gpumeth.arguments import as_store
from gpumeth.store import lease
from gpumeth.store.writer import open_writer
from support import (
    assert_same_stores,
    assert_same_values,
    read_layer,
    read_table,
    require_dependency,
)

pytestmark = pytest.mark.slow


def get_directory_size(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


def build_store_in_two_runs(study, store, **options):
    common_options = {"store": store, "manifest": study.manifest, "samples": study.sheet}
    common_options |= {"device": "cpu", "qc": False}  # fifty QC columns are slow to write to S3
    gpumeth.run([study.get_idat_path(index) for index in range(5)], **common_options, **options)
    gpumeth.run(study.idats, **common_options)


@pytest.fixture
def uncompressed_store(study, tmp_path):
    build_store_in_two_runs(study, store := tmp_path / "uncompressed", shard_samples=8)
    return store


def test_compressed_store_is_smaller_and_lossless(study, uncompressed_store):
    build_store_in_two_runs(study, study.store, compress=True, shard_samples=8)
    for store in (study.store, uncompressed_store):
        gpumeth.correct(store, batch="sex", keep="none")
        gpumeth.samples(store, remove=study.ids[1])
    assert_same_stores(study.store, uncompressed_store)
    uncompressed_bytes = get_directory_size(uncompressed_store / "meth")
    assert get_directory_size(study.store / "meth") < 0.7 * uncompressed_bytes
    for name in ("flags", "beta_combat"):
        assert_same_values(
            xr.open_zarr(study.store)[name].to_pandas(), read_layer(uncompressed_store, name)
        )


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_shard_corruption_is_detected_at_any_offset(compress, seed, study):
    common_options = {"manifest": study.manifest, "shard_samples": 8, "compress": compress}
    gpumeth.import_arrays(study.idats, store=study.store, **common_options)
    shard_path, rng = study.store / "meth/c/0/0", np.random.default_rng(seed)
    content = bytearray(shard_path.read_bytes())
    offset = [-3, *rng.integers(len(content) - 40, size=3)][seed]
    content[offset] ^= 1
    shard_path.write_bytes(content[:offset] if seed == 1 else content)
    assert list(gpumeth.verify(study.store)["part"]) == ["meth"]
    if offset < 0 and not compress:  # chunks at fixed offsets need no index
        assert_same_values(
            read_layer(study.store, "meth"), read_layer(study.normalized_store, "meth")
        )
    else:
        with pytest.raises(gpumeth.GpumethError, match="the store is corrupt"):
            read_layer(study.store, "meth")


def test_shard_samples_is_applied_and_immutable(study, uncompressed_store, cli):
    assert len(list((uncompressed_store / "beta/c/0").iterdir())) == 2
    build_store_in_two_runs(study, study.store, shard_samples=16)
    assert len(list((study.store / "beta/c/0").iterdir())) == 1
    assert_same_stores(study.store, uncompressed_store)
    for options, expected_message in (
        (["--compress"], "cannot be changed"),
        (["--shard-samples", 9], "8, 16"),
    ):
        result = cli(*study.run_arguments, *options)
        assert result.code == 2 and expected_message in result.err


@pytest.fixture(scope="module")
def minio_server():
    require_dependency(shutil.which("minio"), "MinIO")
    with socket.socket() as api_socket, socket.socket() as console_socket:
        api_socket.bind(("127.0.0.1", 0))
        console_socket.bind(("127.0.0.1", 0))
        address, console_address = (
            f"127.0.0.1:{bound_socket.getsockname()[1]}"
            for bound_socket in (api_socket, console_socket)
        )
    # In memory, because it syncs every object.
    directory, secret = Path(tempfile.mkdtemp(dir="/dev/shm")), uuid.uuid4().hex
    settings = {"ROOT_USER": "tester", "ROOT_PASSWORD": secret, "UPDATE": "off", "BROWSER": "off"}
    command = ["minio", "server", directory / "data", "--address", address, "--quiet"]
    command += ["--console-address", console_address, "--certs-dir", directory / "certs"]
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    with (
        subprocess.Popen(command, env=environment) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            for _ in range(300):
                try:
                    httpx.get(f"http://{address}/minio/health/cluster").raise_for_status()
                    break
                except httpx.HTTPError:
                    time.sleep(0.1)
            s3fs.S3FileSystem().mkdir("arrays")
            yield
        finally:
            process.kill()
            process.wait()
            shutil.rmtree(directory)
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3_store(minio_server):
    return f"s3://arrays/{uuid.uuid4().hex}/study.zarr"


def test_s3_store_matches_local_store(s3_store, study, uncompressed_store, cli, tmp_path):
    build_store_in_two_runs(study, s3_store, shard_samples=8, compress=True)
    for store in (s3_store, uncompressed_store):
        gpumeth.normalize(store, method="noob", overwrite=True)
        gpumeth.correct(store, batch="sex", keep="none")
        gpumeth.samples(store, remove=study.ids[1])
    assert_same_stores(s3_store, uncompressed_store)
    assert gpumeth.ewas(s3_store, test="case").equals(gpumeth.ewas(uncompressed_store, test="case"))
    assert cli("export", s3_store, "--out", tmp_path / "b.csv").code == 0
    assert_same_values(read_layer(uncompressed_store), read_table(tmp_path / "b.csv"))
    assert_same_values(xr.open_zarr(s3_store)["beta"].to_pandas(), read_layer(uncompressed_store))
    assert gpumeth.report(s3_store).read_text().startswith("<!")
    assert figures.beta_densities(s3_store).axes
    gpumeth.merge([s3_store, uncompressed_store], store=tmp_path / "merged")
    assert_same_values(read_layer(tmp_path / "merged"), read_layer(uncompressed_store))

    filesystem = s3fs.S3FileSystem(use_listings_cache=False)
    content = b"".join(filesystem.cat(filesystem.find(s3_store)).values())
    assert study.ids[1].encode() not in content and not filesystem.find(f"{s3_store}/beta/c/")
    filesystem.rm(f"{s3_store}/meth/c/0/1")
    result = cli("verify", s3_store)
    assert result.code == 2 and f"{s3_store}/meth/c/0/1 is missing" in result.err


def test_s3_store_supports_job_arrays_and_processes(s3_store, study, tmp_path):
    (pipeline_path := tmp_path / "p.toml").write_text(
        f'store = "{s3_store}"\n[import]\ninputs = "idat"\nmanifest = "idat/manifest.csv"\n'
        "shard_samples = 8\n[normalize]\n"
    )
    gpumeth.plan_parts(pipeline_path)
    gpumeth.run_part(pipeline_path, 2, of=2, scheduler="processes", workers=1)
    gpumeth.run_part(pipeline_path, 1, of=2)
    assert (gpumeth.finalise_parts(pipeline_path)["status"] == "unchanged").all()
    assert_same_values(read_layer(s3_store), read_layer(study.normalized_store))


def test_s3_expired_lease_rejects_commit(s3_store, study, monkeypatch):
    gpumeth.import_arrays(study.get_idat_path(0), store=s3_store, manifest=study.manifest)
    monkeypatch.setattr(lease, "_LEASE_TTL_SECONDS", 0.3)
    monkeypatch.setattr(lease, "_HEARTBEAT_INTERVAL_SECONDS", 600)
    with (
        pytest.raises(gpumeth.GpumethError, match="another process acquired it"),
        open_writer(as_store(s3_store)) as expired_writer,
    ):
        gpumeth.import_arrays(study.get_idat_path(1), store=s3_store)
        expired_writer.set_column_values("excluded", np.arange(1), True)
        expired_writer.commit()
    assert list(gpumeth.samples(s3_store)["excluded"]) == [False, False]


def test_s3_import_reports_outage_and_resumes(s3_store, study, cli, monkeypatch):
    command = "import", study.idats, "--store", s3_store, "--manifest", study.manifest
    original_call, call_counter = s3fs.S3FileSystem._call_s3, itertools.count()

    async def call_with_outage(*arguments, **options):
        if next(call_counter) >= 40:
            raise EndpointConnectionError(endpoint_url="the server")
        return await original_call(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_call_s3", call_with_outage)
        result = cli(*command)
    assert result.code == 2 and f"Lost the connection to {s3_store}" in result.err
    monkeypatch.setattr(lease, "_LEASE_TTL_SECONDS", 0.3)
    assert cli(*command).code == 0
    assert_same_values(read_layer(s3_store, "meth"), read_layer(study.normalized_store, "meth"))


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("s3://absent/s.zarr", "Cannot reach"),
        ("s3://arrays", "must name"),
        ("s3://arrays/x", "not exist"),
    ],
)
def test_info_rejects_invalid_s3_url(minio_server, url, expected_message, cli):
    result = cli("info", url)
    assert result.code == 2 and expected_message in result.err and url in result.err


def test_geo_writes_samples_and_series_log_to_s3(s3_store, tmp_path):
    repository, arrays = FakeGeoSite(tmp_path / "geo"), SimulatedArrays(tmp_path / "arrays", 4)
    options = {"store": s3_store, "mirror": repository.root, "manifest": arrays.manifest}
    for accession, expected_statuses in (("GSE1", ["ok"]), ("GSE2", ["present", "ok"])):
        samples = repository.create_samples(arrays, 2)
        repository.add_series(accession, samples, idats=samples)
        assert list(gpumeth.geo(platform="GPL13534", **options)["status"]) == expected_statuses
    gpumeth.export(s3_store, tmp_path / "series.csv", layer="series")
    assert list(read_table(tmp_path / "series.csv")["imported"]) == [2, 2]
    assert read_layer(s3_store).shape[1] == 4
