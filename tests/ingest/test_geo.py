"""`gpumeth geo` against GEO's layout, as a local mirror and on a loopback server."""

import gzip
import io
import logging
import os
import signal
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gpumeth
from fake_geo import (
    ERROR_PAGE,
    FakeGeoSite,
    SimulatedArrays,
    build_tar,
    format_signal_table,
    get_accession_directory,
    gzip_content,
    serve_geo,
    shuffle_items,
)
from gpumeth.ingest.geo import accessions, repositories, series_importer
from gpumeth.io import http
from support import ROOT, read_layer, read_table, snapshot_files

pytestmark = pytest.mark.slow

FAST_RETRY_SETUP = (
    "from gpumeth.ingest.geo import repositories; from gpumeth.io import http; "
    "http._INITIAL_BACKOFF_SECONDS = 0.002; repositories._FILE_RATE = 1000"
)


@pytest.fixture(autouse=True)
def _fast_retries(monkeypatch):
    monkeypatch.setattr(http, "_INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr(repositories, "_FILE_RATE", 1000)
    monkeypatch.delenv("NCBI_API_KEY", raising=False)


@pytest.fixture(scope="module")
def simulated_arrays(tmp_path_factory):
    root = tmp_path_factory.mktemp("arrays")
    first_arrays = SimulatedArrays(root / "first", 170)
    return first_arrays, SimulatedArrays(root / "second", 12, probes=4000, seed=2)


@pytest.fixture
def geo(simulated_arrays, tmp_path, empty_cache):
    site = FakeGeoSite(tmp_path / "geo")
    scans = iter(simulated_arrays[0].ids)
    options = {
        "store": tmp_path / "s.zarr",
        "manifest": [array_set.manifest for array_set in simulated_arrays],
    }

    def run_geo(*accessions, server=None, **overrides):
        source_options = {"base_url": server.url} if server else {"mirror": site.root}
        return gpumeth.geo(list(accessions), **options | source_options | overrides)

    def create_samples(sample_count):
        return site.create_samples(
            simulated_arrays[0], sample_count, scans=[next(scans) for _ in range(sample_count)]
        )

    return SimpleNamespace(
        site=site, run=run_geo, create_samples=create_samples, store=options["store"]
    )


def get_supplement_directory(geo, accession):
    return geo.site.root / get_accession_directory(accession) / "suppl"


def get_titles(samples):
    return [sample.title for sample in samples]


def make_signal_file(samples, names=None, **options):
    return gzip_content(format_signal_table(samples, names or get_titles(samples), **options))


def assert_samples_stored(store, samples, layer_name="meth"):
    actual = read_layer(store, layer_name)
    for sample in samples:
        np.testing.assert_array_equal(actual[sample.accession], sample.get_layer_values(layer_name))


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_accession_directory_follows_geo_layout():
    actual = [
        accessions.get_accession_directory(accession)
        for accession in ("GSE158089", "GSE939", "GSM1000")
    ]
    assert actual == [
        "series/GSE158nnn/GSE158089",
        "series/GSEnnn/GSE939",
        "samples/GSM1nnn/GSM1000",
    ]


def test_geo_selects_best_source_per_sample(geo, cli, tmp_path):
    samples = geo.create_samples(6)
    geo.site.add_series(
        "GSE1", samples, {"GSE1_signals.txt.gz": make_signal_file(samples[:4])}, samples[:2]
    )
    (row,) = geo.run("GSE1").itertuples()
    assert (row.status, row.source, row.imported) == ("ok", "idat, signals, betas", 6)
    table = gpumeth.samples(geo.store)
    assert list(table["import_kind"]) == ["idat"] * 2 + ["signals"] * 2 + ["betas"] * 2
    assert list(table["geo_match"]) == ["accession"] * 2 + ["title"] * 2 + ["accession"] * 2
    assert list(table["age"]) == [int(sample.accession[3:]) % 60 + 20 for sample in samples]
    assert list(table["sex"]) == list("FMFMFM")
    assert table["slide"].iloc[0] == samples[0].scan.split("_")[0]
    assert_samples_stored(geo.store, samples[:2], "beta")
    assert_samples_stored(geo.store, samples[:4])
    assert_samples_stored(geo.store, samples, "beta_raw")

    assert "came only as betas" in cli("export", geo.store, "--out", tmp_path / "b.csv").err
    assert list(read_table(tmp_path / "b.csv")) == list(table.index[:4])
    gpumeth.export(geo.store, tmp_path / "b.csv", include_betas=True)
    exported = read_table(tmp_path / "b.csv").astype("float32")
    np.testing.assert_array_equal(exported.iloc[:, 5], samples[5].get_layer_values("beta_raw"))
    np.testing.assert_array_equal(exported.iloc[:, 0], samples[0].get_layer_values("beta"))


def set_sample_fields(samples, **fields):
    for index, sample in enumerate(samples):
        for name, make_value in fields.items():
            setattr(sample, name, make_value(index, sample))


MATCH_RULES = {
    "accession": lambda s: [f"{x.accession}_blood" for x in s],
    "title": lambda s: [x.title.upper().replace(" ", ".") for x in s],
    "description": lambda s: (
        set_sample_fields(s, description=lambda n, _: f"SAMPLE {9 - n}")
        or [str(9 - n) for n in range(len(s))]
    ),
    "sentrix": lambda s: (
        set_sample_fields(s, description=lambda _, x: f"Scanned as {x.scan}")
        or [f"X{x.scan}" for x in s]
    ),
    "words of title": lambda s: [x.title.split()[1] for x in s],
    "characteristic lab id": lambda s: (
        set_sample_fields(s, characteristics=lambda n, _: [f"lab id: B{n}"])
        or [f"B{n}" for n in range(len(s))]
    ),
    "values": lambda s: [f"SAMPLE {n}" for n in shuffle_items(range(len(s)))],
}


@pytest.mark.parametrize("rule", MATCH_RULES)
def test_geo_matches_columns_regardless_of_order(rule, geo):
    samples = geo.create_samples(6)
    pairs = shuffle_items(list(zip(samples, MATCH_RULES[rule](samples), strict=True)), 3)
    geo.site.add_series(
        "GSE1", samples, {"GSE1_raw.txt.gz": make_signal_file(*zip(*pairs, strict=True))}
    )
    assert geo.run("GSE1").loc["GSE1", ["status", "matched_by"]].tolist() == ["ok", rule]
    assert_samples_stored(geo.store, samples)


def test_ambiguous_match_requires_matches_file(geo, tmp_path):
    samples = geo.create_samples(4)
    samples[2].title = samples[3].title = "twin"
    names = [samples[0].title, samples[1].title, "twin", "Twin 2"]
    samples[1].description = samples[0].title  # contradicts the title
    geo.site.add_series(
        "GSE1", samples, {"GSE1_raw.txt.gz": make_signal_file(samples, names)}, betas=False
    )
    (row,) = geo.run("GSE1").itertuples()
    assert (row.status, row.imported, row.failed) == ("partial", 1, 3)
    assert "twin, Twin 2" in row.reason and "--matches" in row.reason
    assert gpumeth.samples(geo.store)["import_status"].value_counts()["failed"] == 3
    pairs = "".join(
        f"{name};{sample.accession}\n" for name, sample in zip(names, samples, strict=True)
    )
    (tmp_path / "m.csv").write_text(f"column;gsm\n{pairs}")
    assert geo.run("GSE1", matches=tmp_path / "m.csv").loc["GSE1", "status"] == "ok"
    assert_samples_stored(geo.store, samples)


def test_geo_does_not_match_columns_by_bare_number(geo):
    samples = geo.create_samples(3)
    set_sample_fields(
        samples,
        title=lambda index, _: f"Patient {index + 1}",
        characteristics=lambda index, _: [f"id: {index + 1}"],
    )
    geo.site.add_series(
        "GSE1", samples, {"GSE1_raw.txt.gz": make_signal_file(samples, ["1", "2", "3"])}
    )
    (row,) = geo.run("GSE1").itertuples()
    assert row.status == "failed" and "--source betas" in row.reason
    assert geo.run("GSE1", source="betas").loc["GSE1", "source"] == "betas"


def build_workbook(text):
    buffer = io.BytesIO()
    pd.read_csv(io.StringIO(text), sep="\t").to_excel(buffer, index=False)
    return buffer.getvalue()


LAYOUTS = {
    "two files": lambda s: {
        "GSE1_methylated.csv.gz": make_signal_file(s, suffixes=(None, "")),
        "GSE1_unmethylated.csv.gz": make_signal_file(s[::-1], suffixes=("", None)),
    },
    "two parts": lambda s: {f"GSE1_part{n}.txt.gz": make_signal_file(s[n::2]) for n in (0, 1)},
    "zip": lambda s: {
        "GSE1_data.zip": build_zip(
            {"a/raw.txt": format_signal_table(s, get_titles(s)), "a/notes.txt": "Hello"}
        )
    },
    "workbook": lambda s: {
        "GSE1_signals.xlsx.gz": gzip_content(build_workbook(format_signal_table(s, get_titles(s))))
    },
    "one file per sample": lambda s: {
        "GSE1_RAW.tar": build_tar(
            {f"{x.accession}_x.txt.gz": make_signal_file([x], [""]) for x in s}
        )
    },
    "archived idats": lambda s: {
        "GSE1_idats.tar.gz": build_tar(
            {
                f"d/{x.accession}_{c}.idat": x.arrays.read_idat_bytes(x.scan, c)
                for x in s
                for c in ("Grn", "Red")
            },
            "w:gz",
        )
    },
    "with unrelated tables": lambda s: {
        "GSE1_signals.txt.gz": make_signal_file(s),
        "GSE1_DMPs.csv.gz": gzip_content("probe,logFC,t\ncg90000001,-3,12\n"),
        "GSE1_processed.txt.gz": ERROR_PAGE,
        "GSE1_expression.txt.gz": gzip_content("ID,donor 998\nILMN_1,800\nILMN_2,90\n"),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_geo_imports_signal_file_layouts(layout, geo):
    samples = geo.create_samples(3)
    geo.site.add_series("GSE1", samples, LAYOUTS[layout](samples))
    with serve_geo(geo.site) as server:
        assert geo.run("GSE1", server=server).loc["GSE1", "status"] == "ok"
    assert_samples_stored(geo.store, samples)
    assert_samples_stored(geo.store, samples, "unmeth")


def test_geo_ignores_clinical_and_statistics_tables(geo):
    samples = geo.create_samples(2)
    files = {
        "GSE1_patients.xlsx": build_workbook("id\tage\t\nP1\t50\t3\nP1\t60\t1\n"),
        "GSE1_hits.csv.gz": gzip_content("probe,logFC,bp\ncg90000001,-3,120000\n"),
    }
    geo.site.add_series("GSE1", samples, files)
    assert geo.run("GSE1").loc["GSE1", ["status", "source"]].tolist() == ["ok", "betas"]


def insert_extra_field(text):
    return text.replace("cg90002900\t", "cg90002900\t7\t")


CORRUPTIONS = {
    "truncated or corrupt gzip": lambda text: gzip_content(text)[:-5000],
    "HTML": lambda text: ERROR_PAGE,
    "has 8 cells, not 7": lambda text: gzip_content(insert_extra_field(text)),
    "points outside": lambda text: build_tar({"../signals.txt": text.encode()}),
    "swapped": lambda text: gzip_content(
        text.replace(" Meth", " x").replace("Unmeth", "Meth").replace(" x", " Unmeth")
    ),
    "--columns": lambda text: gzip_content(
        text.replace(" Unmethylated Signal", "").replace(" Methylated Signal", "")
    ),
}


@pytest.mark.parametrize("expected_message", CORRUPTIONS)
def test_corrupt_signals_fail_without_beta_fallback(expected_message, geo):
    valid_samples, corrupt_samples = geo.create_samples(2), geo.create_samples(3)
    text = format_signal_table(corrupt_samples, get_titles(corrupt_samples))
    geo.site.add_series(
        "GSE1", corrupt_samples, {"GSE1_signals.txt.gz": CORRUPTIONS[expected_message](text)}
    )
    geo.site.add_series("GSE2", valid_samples, idats=valid_samples)
    with serve_geo(geo.site) as server:
        result = geo.run("GSE1", "GSE2", server=server)
        assert result["status"].to_dict() == {"GSE1": "failed", "GSE2": "ok"}
        assert expected_message in result.loc["GSE1", "reason"]
        assert "GSE1_signals.txt.gz" in result.loc["GSE1", "reason"]
        assert len(gpumeth.samples(geo.store)) == 2
        geo.site.add_file("GSE1", "suppl/GSE1_signals.txt.gz", gzip_content(text))
        server.requests.clear()
        assert list(geo.run("GSE1", "GSE2", server=server)["status"]) == ["present", "ok"]
        assert not server.get_requested_paths("GSE2")
    assert_samples_stored(geo.store, valid_samples + corrupt_samples)


def test_geo_imports_superseries_and_shared_samples(geo, simulated_arrays, tmp_path):
    idat_samples, signal_samples, new_samples = map(geo.create_samples, (2, 3, 2))
    epic_samples = geo.site.create_samples(
        simulated_arrays[1], 2, "GPL21145", simulated_arrays[1].ids[:2]
    )
    expression_samples = geo.site.create_samples(
        simulated_arrays[0], 1, "GPL10558", simulated_arrays[0].ids[-1:]
    )
    geo.site.add_series("GSE1", idat_samples + epic_samples, idats=idat_samples + epic_samples)
    geo.site.add_series("GSE2", signal_samples)
    geo.site.add_series("GSE3", expression_samples)
    all_samples = idat_samples + epic_samples + signal_samples + expression_samples
    files = {"GSE4_raw.txt.gz": make_signal_file(signal_samples)}
    geo.site.add_series("GSE4", all_samples, files, members=["GSE1", "GSE2", "GSE3"])
    geo.site.add_series("GSE5", idat_samples + new_samples, idats=idat_samples + new_samples)
    with serve_geo(geo.site) as server:
        result = geo.run("GSE4", "gse5", "GSE1", server=server)
        summary = result[["status", "source", "imported", "elsewhere"]]
        assert list(summary.itertuples(name=None)) == [
            ("GSE1", "ok", "idat", 4, 0),
            ("GSE2", "ok", "signals", 3, 0),
            ("GSE3", "skipped", "", 0, 0),
            ("GSE4", "ok", "", 0, 7),
            ("GSE5", "ok", "idat", 2, 2),
        ]
        assert not server.get_requested_paths(f"{idat_samples[0].accession}_")
        server.requests.clear()
        assert len(geo.run("GSE4", "GSE5", server=server)) == 5 and not server.requests
    assert_samples_stored(geo.store, idat_samples + signal_samples + new_samples)
    assert_samples_stored(tmp_path / "s.custom-second.zarr", epic_samples, "beta")
    gpumeth.export(geo.store, tmp_path / "series.csv", layer="series")
    assert "GPL10558" in read_table(tmp_path / "series.csv").loc["GSE3", "reason"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_geo_accepts_sample_lists_and_platforms(is_remote, geo, simulated_arrays, tmp_path):
    samples = geo.create_samples(3)
    geo.site.add_series("GSE1", samples, idats=samples)
    epic_samples = geo.site.create_samples(
        simulated_arrays[1], 1, "GPL21145", simulated_arrays[1].ids[:1]
    )
    second_series = geo.site.add_series("GSE2", geo.create_samples(1) + epic_samples)
    (tmp_path / "list.txt").write_text(
        f"\ufeffMy list\r\n\r\n{samples[1].accession.lower()} \r\nGSM7\r\n"
    )
    with serve_geo(geo.site) as server:
        server = server if is_remote else None
        result = geo.run(tmp_path / "list.txt", server=server)
        assert result["status"].to_dict() == {"GSE1": "ok", "GSM7": "failed"}
        assert list(gpumeth.samples(geo.store).index) == [samples[1].accession]
        assert list(geo.run(platform="450k", skip="GSE1", server=server).index) == ["GSE2"]
        assert list(geo.run(platform="GPL13534", server=server)["imported"]) == [3, 1]
    assert len(gpumeth.samples(geo.store)) == 4 and not list(tmp_path.glob("s.*.zarr"))
    assert_samples_stored(geo.store, second_series[:1], "beta_raw")


def test_refresh_imports_samples_added_to_series(geo):
    samples = geo.create_samples(3)
    geo.site.add_series("GSE1", samples[:2])
    geo.run("GSE1")
    geo.site.add_series("GSE1", samples, idats=samples[2:])
    assert geo.run("GSE1").loc["GSE1", "imported"] == 2
    assert geo.run("GSE1", refresh=True).loc["GSE1", "imported"] == 3
    assert list(gpumeth.samples(geo.store)["beta_status"]) == ["skipped", "skipped", "ok"]


def test_dry_run_lists_sources_without_writing(geo, cli, tmp_path):
    idat_samples, signal_samples = geo.create_samples(2), geo.create_samples(2)
    geo.site.add_series("GSE1", idat_samples, idats=idat_samples)
    geo.site.add_series(
        "GSE2", signal_samples, {"GSE2_raw.txt.gz": make_signal_file(signal_samples)}
    )
    snapshot = snapshot_files(tmp_path)
    with serve_geo(geo.site) as server:
        result = cli(
            "geo", "GSE1,GSE2", "GSE3", "--store", geo.store, "--base-url", server.url, "--dry-run"
        )
    plan = pd.read_csv(io.StringIO(result.out), sep="\t", index_col=0)
    assert result.code == 0 and plan["status"].tolist() == ["new", "new", "failed"]
    assert plan["source"].tolist()[:2] == ["idat", "signals"]
    for series, name in (("GSE1", "GSE1_RAW.tar"), ("GSE2", "GSE2_raw.txt.gz")):
        size_bytes = (get_supplement_directory(geo, series) / name).stat().st_size
        assert plan.loc[series, ["files", "bytes"]].tolist() == [name, size_bytes]
    assert snapshot_files(tmp_path) == snapshot and not geo.store.exists()


def test_downloads_respect_disk_limit(geo, empty_cache):
    idat_samples, signal_samples = geo.create_samples(12), geo.create_samples(20)
    geo.site.add_series("GSE1", idat_samples, idats=idat_samples)
    geo.site.add_series(
        "GSE2", signal_samples, {"GSE2_raw.txt.gz": make_signal_file(signal_samples)}
    )
    disk_usages = []

    def record_disk_usage(path):
        files = empty_cache.glob("geo/*/*")
        disk_usages.append(
            sum(f.stat().st_size for f in files if f.suffix != ".version" and f.exists())
        )

    with serve_geo(geo.site) as server:
        server.on_request = record_disk_usage
        result = geo.run("GSE1", "GSE2", server=server, disk="250kB", connections=1)
    assert 100_000 < max(disk_usages) <= 250_000 and not list(empty_cache.glob("geo/*"))
    assert result["status"].tolist() == ["ok", "failed"]
    assert "--disk allows 250,000" in result.loc["GSE2", "reason"]
    assert_samples_stored(geo.store, idat_samples, "beta")


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes_or_restarts(supports_ranges, geo):
    samples = geo.create_samples(2)
    geo.site.add_series("GSE1", samples, idats=samples, sample_files=False)
    with serve_geo(geo.site) as server:
        server.supports_ranges = supports_ranges

        def truncate_response(path):
            should_truncate = "RAW" in path and (
                supports_ranges or len(server.get_requested_paths("RAW")) < 3
            )
            server.max_bytes = 9000 if should_truncate else None

        server.on_request = truncate_response
        assert geo.run("GSE1", server=server).loc["GSE1", "status"] == "ok"
    offsets = [offset for _, path, offset, _ in server.requests if "RAW" in path]
    assert offsets == (list(range(0, 9000 * len(offsets), 9000)) if supports_ranges else [0, 0, 0])
    assert_samples_stored(geo.store, samples, "beta")


def test_download_restarts_if_remote_file_changes(geo):
    samples = geo.create_samples(3)
    old_text = "x" * 9 + format_signal_table(samples[::-1], get_titles(samples))
    geo.site.add_series("GSE1", samples, {"GSE1_raw.zip": build_zip({"raw.txt": old_text})})
    updated_content = build_zip({"raw.txt": format_signal_table(samples, get_titles(samples))})
    with serve_geo(geo.site) as server:
        server.max_bytes = 20_000

        def replace_file_on_resume(_):
            if any(offset and "zip" in path for _, path, offset, _ in server.requests):
                geo.site.add_file("GSE1", "suppl/GSE1_raw.zip", updated_content)

        server.on_request = replace_file_on_resume
        geo.run("GSE1", server=server, connections=1)
    assert_samples_stored(geo.store, samples)


def test_geo_rerun_downloads_only_failed_sample(geo, cli):
    samples = geo.create_samples(4)
    geo.site.add_series("GSE1", samples, idats=samples)
    (geo.site.root / get_accession_directory("GSE1") / "suppl/GSE1_RAW.tar").unlink()
    idat_path = get_supplement_directory(geo, samples[1].accession) / samples[1].files[0]
    original_content = idat_path.read_bytes()
    idat_path.write_bytes(original_content[:-100])
    with serve_geo(geo.site) as server:
        command = ("geo", "GSE1", "--store", geo.store, "--base-url", server.url)
        result = cli(*command, "--manifest", samples[0].arrays.manifest)
        assert result.code == 3 and f"{idat_path.name} is truncated" in result.err
        idat_path.write_bytes(original_content)
        server.requests.clear()
        assert cli(*command).code == 0
        assert len(server.get_requested_paths("idat")) == 2
        assert len(server.get_requested_paths(samples[1].accession)) == 2
        assert cli("geo", "GSE99", "--store", geo.store, "--base-url", server.url).code == 2
    assert_samples_stored(geo.store, samples, "beta")


def test_search_respects_rate_limit_and_hides_api_key(geo, monkeypatch, caplog):
    geo.site.search_index = {f"GSE{number}": {"GPL13534"} for number in range(1, 66)}
    monkeypatch.setenv("NCBI_API_KEY", "secret")
    caplog.set_level(logging.INFO)
    with serve_geo(geo.site) as server:
        actual = repositories.HttpRepository(server.url, None, None).find_series(["GPL13534"])
        assert actual == list(geo.site.search_index)
        request_times = [timestamp for timestamp, *_ in server.requests]
        assert len(request_times) == 4 and request_times[-1] - request_times[0] > 0.9
        assert not any("api_key" in query for *_, query in server.requests)
        repositories.HttpRepository(server.url, server.url + "../entrez/eutils", None).find_series(
            ["GPL1"]
        )
        assert server.requests[-1][3]["api_key"] == "secret"
    assert "api_key=" in caplog.text and "secret" not in caplog.text


def test_geo_falls_back_to_soft_without_matrix(geo):
    samples = geo.create_samples(2)
    text = "^SERIES = GSE1\n!Series_geo_accession = GSE1\n"
    for sample in samples:
        rows = sample.get_layer_values("beta_raw").to_csv(sep="\t", header=False)
        text += f"^SAMPLE = {sample.accession}\n!Sample_platform_id = GPL13534\n#VALUE = beta\n"
        text += f"!sample_table_begin\nID_REF\tVALUE\n{rows}!sample_table_end\n"
    geo.site.add_file("GSE1", "soft/GSE1_family.soft.gz", gzip_content(text))
    with serve_geo(geo.site, flaky=True) as server:
        assert geo.run("GSE1", server=server).loc["GSE1", "source"] == "betas"
    assert_samples_stored(geo.store, samples, "beta_raw")


def test_geo_flags_duplicate_array(geo, simulated_arrays):
    first_series = geo.create_samples(4)
    second_series = geo.site.create_samples(
        simulated_arrays[0], 1, scans=[first_series[2].scan]
    ) + geo.create_samples(1)
    geo.site.add_series("GSE1", first_series, idats=first_series)
    rows = format_signal_table(second_series, get_titles(second_series)).splitlines(keepends=True)
    filtered_text = "".join(row for index, row in enumerate(rows) if index % 11 != 5)
    geo.site.add_series("GSE2", second_series, {"GSE2_raw.txt.gz": gzip_content(filtered_text)})
    geo.run("GSE1", "GSE2")
    flags = gpumeth.samples(geo.store)["import_duplicate_of"].dropna()
    assert flags.to_dict() == {second_series[0].accession: first_series[2].accession}


def test_phenotypes_pivot_to_typed_columns(geo, tmp_path, caplog):
    first_series, second_series = geo.create_samples(2), geo.create_samples(2)
    first_series[0].characteristics = [
        "Age: 7",
        "note: =cmd|' /C calc'!A0",
        "drawn: 31/01/2020",
        "age: 1,5",
    ]
    first_series[1].characteristics = [
        "age: 61",
        "drawn: 01/02/2020",
        "excluded: yes",
        "cells: 12,500",
    ]
    second_series[0].characteristics = ["age: 70 years", *(f"key {n}: {n}" for n in range(300))]
    second_series[1].characteristics = ["age: 80"]
    geo.site.add_series("GSE1", first_series)
    geo.site.add_series("GSE2", second_series)
    geo.run("GSE1", "GSE2")
    assert "similar keys 'Age', 'age'" in caplog.text
    assert len(list(geo.store.iterdir())) < 60
    table = gpumeth.samples(geo.store, where="geo_series == 'GSE1'")
    assert table["age"].tolist() == [1.5, 61] and table["Age"].fillna(0).tolist() == [7, 0]
    assert table["drawn"].tolist() == ["2020-01-31", "2020-02-01"]
    assert table[["excluded", "geo_excluded", "cells"]].iloc[1].tolist() == [False, "yes", "12,500"]
    assert "key 5" not in table
    selected = gpumeth.samples(geo.store, where="age > 60 or `key 299` == 299")
    assert list(selected.index) == [
        sample.accession for sample in (first_series[1], *second_series)
    ]
    assert gpumeth.open(geo.store)["drawn"].values[0] == "2020-01-31"
    gpumeth.export(geo.store, tmp_path / "p.csv", layer="phenotypes")
    phenotypes = read_table(tmp_path / "p.csv").set_index("key", append=True)["value"]
    assert phenotypes[second_series[0].accession, "key 299"] == "299"
    assert phenotypes[first_series[0].accession, "note"].startswith("'=cmd")

    corrections = pd.DataFrame(
        {"age": [70, None]}, [second_series[0].accession, first_series[0].accession]
    )
    table = gpumeth.samples(geo.store, update=corrections)
    assert table["age"].fillna(0).tolist() == [0, 61, 70, 80]


def test_removed_sample_is_erased_and_not_downloaded(geo):
    samples = geo.create_samples(3)
    samples[0].characteristics = ["diagnosis: very private"]
    geo.site.add_series("GSE1", samples, idats=samples)
    (geo.site.root / get_accession_directory("GSE1") / "suppl/GSE1_RAW.tar").unlink()
    idat_path = get_supplement_directory(geo, samples[0].accession) / samples[0].files[0]
    idat_path.write_bytes(gzip.compress(b"IDAT"))
    assert samples[0].accession in geo.run("GSE1").loc["GSE1", "reason"]
    gpumeth.samples(geo.store, remove=samples[0].accession)
    assert geo.run("GSE1").loc["GSE1", "status"] == "ok"
    store_content = b"".join(snapshot_files(geo.store).values())
    assert b"very private" not in store_content
    assert samples[0].accession.encode() not in store_content


def test_geo_skips_sample_removed_by_alias_or_before_merge(geo, simulated_arrays, tmp_path):
    samples = geo.create_samples(3)
    geo.site.add_series("GSE1", samples, idats=samples)
    geo.run("GSE1")
    idat_directories = [get_supplement_directory(geo, sample.accession) for sample in samples]
    gpumeth.run(
        idat_directories[0], store=tmp_path / "manual", manifest=simulated_arrays[0].manifest
    )
    (file_name,) = gpumeth.samples(tmp_path / "manual").index
    assert file_name.startswith(f"{samples[0].accession}_")
    gpumeth.samples(tmp_path / "manual", remove=file_name, yes=True)
    gpumeth.samples(geo.store, remove=samples[1].accession)
    gpumeth.run(idat_directories[1], store=geo.store)
    assert samples[1].accession.encode() not in b"".join(snapshot_files(geo.store).values())

    gpumeth.merge([tmp_path / "manual", geo.store], store=tmp_path / "merged")
    assert geo.run("GSE1", store=tmp_path / "merged").loc["GSE1", "status"] == "ok"
    assert list(gpumeth.samples(tmp_path / "merged").index) == [samples[2].accession]


def test_run_does_not_route_removed_sample_to_sibling(geo, simulated_arrays, tmp_path):
    samples = geo.create_samples(1) + geo.site.create_samples(simulated_arrays[1], 1)
    geo.site.add_series("GSE1", samples, idats=samples)
    idat_directories = [get_supplement_directory(geo, sample.accession) for sample in samples]
    green_path = next(idat_directories[1].glob("*Grn*"))
    content = green_path.read_bytes()
    options = {"manifest": [array_set.manifest for array_set in simulated_arrays]}
    green_path.write_bytes(gzip.compress(b"IDAT"))
    gpumeth.run(idat_directories, store=geo.store, **options)
    (failed_id,) = gpumeth.samples(geo.store, where="import_status == 'failed'").index
    gpumeth.samples(geo.store, remove=failed_id)
    green_path.write_bytes(content)
    assert failed_id not in gpumeth.run(idat_directories, store=geo.store, **options).index
    assert list(tmp_path.glob("*.zarr")) == [geo.store]


def test_series_per_commit_grows_with_store_size(geo, monkeypatch):
    monkeypatch.setattr(series_importer, "_MIN_COMMIT_FRACTION", 1 / 2)
    for number in range(1, 28):
        geo.site.add_series(f"GSE{number}", geo.create_samples(1))
    assert (geo.run(platform="GPL13534")["status"] == "ok").all()
    imports = [step for step in gpumeth.info(geo.store)["history"] if step["action"] == "import"]
    assert [step["samples"] for step in imports] == [1, 1, 1, 2, 3, 4, 6, 9]


def create_fifty_series(geo, arrays):
    """Return the samples expected to have signals, and the series expected to fail."""
    signal_samples, failing_series, earlier_samples = [], [], []
    corruptions = list(CORRUPTIONS.values())
    for index in range(50):
        accession, samples, scenario = f"GSE{975 + index}", geo.create_samples(3), index % 10
        if scenario in (0, 1, 2):
            listed = earlier_samples[:1] + samples if scenario == 2 else samples
            geo.site.add_series(accession, listed, idats=listed, sample_files=scenario != 1)
            earlier_samples = samples if scenario == 0 else earlier_samples
        elif scenario == 3:
            geo.site.add_series(accession, samples)
        elif scenario == 4:
            corrupt_content = corruptions[index // 10](
                format_signal_table(samples, get_titles(samples))
            )
            geo.site.add_series(
                accession, samples, {f"{accession}_signals.txt.gz": corrupt_content}
            )
            failing_series.append(accession)
        elif scenario == 5:
            epic_samples = geo.site.create_samples(
                arrays[1], 1, "GPL21145", [arrays[1].ids[index // 10]]
            )
            geo.site.add_series(accession, samples + epic_samples, idats=samples + epic_samples)
        else:
            layout = ["two files", "zip", "one file per sample", "two parts"][scenario - 6]
            files = {
                file_name.replace("GSE1", accession): content
                for file_name, content in LAYOUTS[layout](samples).items()
            }
            members = [f"GSE{974 + index}"] if scenario == 9 else []
            geo.site.add_series(accession, samples, files, members=members)
        signal_samples += samples if scenario not in (3, 4) else []
    return signal_samples, failing_series


def test_killed_platform_import_matches_uninterrupted(geo, simulated_arrays, tmp_path):
    signal_samples, failing_series = create_fifty_series(geo, simulated_arrays)
    with serve_geo(geo.site) as server:
        uninterrupted = geo.run(platform="GPL13534", server=server)
    assert len(uninterrupted) == 50
    assert list(uninterrupted.index[uninterrupted["status"] != "ok"]) == failing_series
    assert_samples_stored(geo.store, signal_samples)

    store = tmp_path / "killed.zarr"
    program = f"{FAST_RETRY_SETUP}; from gpumeth.cli.main import main; main()"
    with serve_geo(geo.site, flaky=True) as server:
        command = [sys.executable, "-c", program, "geo", "--platform", "GPL13534"]
        command += ["--store", store, "--base-url", server.url]
        command += ["--manifest", simulated_arrays[0].manifest]
        sample_counts = []
        for kill_trigger in ("GSE995/", "GSE1007/", "GSE1020/", None):
            child = subprocess.Popen(command, stderr=subprocess.PIPE)

            def kill_on_request(path, child=child, kill_trigger=kill_trigger):
                if kill_trigger and kill_trigger in path and child.poll() is None:
                    os.kill(child.pid, signal.SIGKILL)

            server.on_request = kill_on_request
            stderr = child.communicate()[1].decode()
            assert child.returncode == (-signal.SIGKILL if kill_trigger else 3), stderr
            sample_counts.append(len(gpumeth.samples(store)))
        assert sample_counts == sorted(set(sample_counts))
        assert any(offset for _, _, offset, _ in server.requests)
    assert gpumeth.verify(store).empty
    assert gpumeth.open(store).load().identical(gpumeth.open(geo.store).load())
    for name in ("series", "phenotypes"):
        for path in (store, geo.store):
            gpumeth.export(path, path.with_suffix(".csv"), layer=name)
        actual, expected = (path.with_suffix(".csv").read_text() for path in (store, geo.store))
        assert sorted(actual.splitlines()) == sorted(expected.splitlines())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((), "Give accessions"),
        (("GSX1",), "nor an accession"),
        (("--platform", "GSE1"), "--platform cannot be"),
        (("GSE1", "--source", "best"), "--source cannot be"),
        (("GSE1", "--disk", "much"), "--disk cannot be"),
        (("GSE1", "--connections", "50"), "from 1 to 8"),
        (("GSE1", "--mirror", "nowhere"), "not a mirror"),
        (("GSE1", "--base-url", "ftp://127.0.0.1/geo"), "http or https"),
        (("GSE1",), "Cannot download http://127.0.0.1"),
    ],
)
def test_geo_rejects_invalid_arguments(arguments, expected_message, cli, tmp_path):
    result = cli("geo", *arguments, "--store", tmp_path / "s")
    assert result.code == 2 and expected_message in result.err


def test_nightly_example_imports_new_series(geo, simulated_arrays, tmp_path):
    example = (ROOT / "docs/examples/nightly-geo.toml").read_text()
    local_config = f'[geo]\nmirror = "{geo.site.root}"\nmanifest = "{simulated_arrays[0].manifest}"'
    (pipeline_path := tmp_path / "nightly.toml").write_text(example.replace("[geo]", local_config))
    for accession, new_count, expected_count in (("GSE1001", 3, 3), ("GSE1002", 2, 5)):
        new_samples = geo.create_samples(new_count)
        geo.site.add_series(accession, new_samples, idats=new_samples)
        assert gpumeth.run_pipeline(pipeline_path)["status"].iloc[-1] == "done"
        assert len(pd.read_parquet(tmp_path / "samples.parquet")) == expected_count
        assert read_table(tmp_path / "series.csv").index[-1] == accession
    assert (gpumeth.run_pipeline(pipeline_path)["status"] == "unchanged").all()


def test_unknown_gpl_is_resolved_by_idat_addresses(
    data_directory, hm27_manifest, geo, simulated_arrays, tmp_path
):
    scans = {
        "4207113116_A": ("HM27", "GPL99001"),
        "GSM4411953": ("Mammal40", "GPL99001"),
        "4207113116_B": ("HM27", "GPL13534"),  # deposited under the wrong platform
    }

    def read_real_idat(scan, channel):
        (path,) = data_directory.glob(f"**/idat/{scans[scan][0]}/{scan}_{channel}.idat*")
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    real_arrays = SimpleNamespace(read_idat_bytes=read_real_idat)
    samples = [
        geo.site.create_samples(real_arrays, 1, gpl, [scan])[0] for scan, (_, gpl) in scans.items()
    ]
    genotyping_samples = geo.site.create_samples(
        simulated_arrays[1], 1, "GPL99002", simulated_arrays[1].ids[:1]
    )
    geo.site.add_series(
        "GSE1", samples + genotyping_samples, idats=samples + genotyping_samples, betas=False
    )
    for manifest in (hm27_manifest, data_directory / "manifests/Mammal40.ordering.tsv.gz"):
        gpumeth.add_manifest(manifest)
    with serve_geo(geo.site) as server:
        (row,) = geo.run("GSE1", server=server, manifest=None).itertuples()
    assert (row.status, row.samples, row.imported) == ("ok", 3, 3)
    stores = {
        gpumeth.info(store_path)["platform"]: set(gpumeth.samples(store_path).index)
        for store_path in tmp_path.glob("*.zarr")
    }
    assert stores == {
        "HM27": {samples[0].accession, samples[2].accession},
        "Mammal40": {samples[1].accession},
    }
