"""IDAT files: agreement with illuminaio and minfi, and handling of invalid files."""

import gzip
import shutil
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumeth
from gpumeth.io.idat.codec import Idat, encode_idat, read_idat
from support import assert_same_values, edit_idat, read_layer, read_table, write_idat


def test_read_idat_matches_illuminaio(data_directory, expected_directory):
    checksums = pd.read_csv(
        expected_directory / "real/HM27_idat_checksums.csv", dtype={"barcode": str}
    )
    assert len(checksums) == 20
    for row in checksums.itertuples():
        idat = read_idat(data_directory / "idat" / row.file)
        actual = idat.barcode, idat.chip_type, idat.position
        assert actual == (row.barcode, row.chip_type, row.position)
        totals = [
            int(array.sum(dtype=np.int64))
            for array in (idat.addresses, idat.means, idat.bead_counts)
        ]
        assert totals == [row.sum_address, row.sum_mean, row.sum_beads]
        assert np.arange(1, row.n + 1) @ idat.means == row.sum_row_times_mean
    assert read_idat(data_directory / "idat/HM27/4207113116_A_Grn.idat").scan_date.startswith("20")


@pytest.mark.slow
def test_raw_signals_match_minfi(data_directory, hm450_manifest, tmp_path):
    directory = data_directory / "matrices/minfiData_HM450_sub"
    for channel, name in (("Grn", "green"), ("Red", "red")):
        for sample, means in read_table(directory / f"{name}.csv.gz").items():
            idat = Idat(means.index.to_numpy(), means.to_numpy(), np.full(len(means), 10))
            write_idat(tmp_path / f"in/{sample}_{channel}.idat", idat)
    sheet = data_directory / "geo/samplesheet_minfiData.csv"
    gpumeth.import_arrays(
        tmp_path / "in", store=tmp_path / "s", manifest=hm450_manifest, samples=sheet
    )
    for name in ("meth", "unmeth"):
        expected = read_table(directory / f"expected_preprocessRaw_{name}.csv.gz")
        assert_same_values(read_layer(tmp_path / "s", name), expected)
    cancer_samples = gpumeth.samples(tmp_path / "s", where="status == 'cancer'")
    assert list(cancer_samples["Sample_Name"]) == ["GroupB_3", "GroupB_1", "GroupB_2"]


def test_import_maps_bead_addresses_to_layers(data_directory, hm27_manifest, tmp_path):
    stem = data_directory / "idat/HM27_titration/5337278031_A"
    gpumeth.import_arrays(f"{stem}_Red.idat.gz", store=tmp_path / "s", manifest=hm27_manifest)
    dataset = gpumeth.open(tmp_path / "s").isel(sample=0)
    idats = {
        channel: read_idat(stem.with_name(f"{stem.name}_{channel}.idat.gz"))
        for channel in ("Grn", "Red")
    }
    means = {
        channel_name: pd.Series(idat.means, idat.addresses).where(idat.bead_counts > 0)
        for channel_name, idat in idats.items()
    }
    design = pd.read_csv(hm27_manifest, skiprows=6, nrows=27_578, index_col=0)
    is_green = (design["Color_Channel"] == "Grn").to_numpy()
    for name, address_column in (("meth", "AddressB_ID"), ("unmeth", "AddressA_ID")):
        green_means, red_means = (
            means[channel][design[address_column]] for channel in ("Grn", "Red")
        )
        np.testing.assert_array_equal(dataset[name], np.where(is_green, green_means, red_means))
        np.testing.assert_array_equal(
            dataset[f"oob_{name}"], np.where(is_green, red_means, green_means)
        )
    np.testing.assert_array_equal(
        dataset["control_red"], means["Red"][dataset["control_address"].values]
    )
    bead_counts = pd.Series(idats["Grn"].bead_counts, idats["Grn"].addresses)
    min_bead_counts = np.minimum(
        bead_counts[design["AddressA_ID"]].to_numpy(), bead_counts[design["AddressB_ID"]].to_numpy()
    )
    np.testing.assert_array_equal(dataset["flags"] & 2 > 0, min_bead_counts < 3)
    assert (dataset["slide"], dataset["position"]) == ("5337278031", "A")
    assert dataset["probes_missing"] == 2


def test_missing_addresses_affect_only_their_sample(study):
    manifest = pd.read_csv(study.manifest, skiprows=3, nrows=50, index_col=0)
    for channel in ("Grn", "Red"):
        is_retained = ~np.isin(
            read_idat(study.get_idat_path(1, channel)).addresses, manifest["AddressA_ID"]
        )
        edit_idat(
            study.get_idat_path(1, channel),
            **dict.fromkeys(
                ("addresses", "means", "bead_counts"),
                lambda values, mask=is_retained: values[mask][::-1],
            ),
        )
    gpumeth.run(study.idats, store=study.store, manifest=study.manifest)
    expected = read_layer(study.normalized_store, "beta_raw")
    expected.loc[manifest.index, study.ids[1]] = np.nan
    assert_same_values(read_layer(study.store, "beta_raw"), expected)
    assert list(gpumeth.samples(study.store)["probes_missing"]) == [0, 50] + [0] * 12


def test_read_idat_ignores_unknown_fields_and_null_bytes(data_directory, tmp_path, recwarn):
    original_path = data_directory / "idat/HM27/4207113116_A_Grn.idat"
    content = original_path.read_bytes()
    (field_count,) = struct.unpack_from("<i", content, 12)
    table_end = 16 + 10 * field_count
    fields = [
        (code, offset + 20) for code, offset in struct.iter_unpack("<Hq", content[16:table_end])
    ]
    fields += [(410, len(content) + 20), (9999, len(content) + 22)]
    field_table = b"".join(struct.pack("<Hq", *field) for field in fields)
    (tmp_path / "a.idat").write_bytes(
        content[:12]
        + struct.pack("<i", field_count + 2)
        + field_table
        + content[table_end:]
        + b"\x01\0\xff"
    )
    np.testing.assert_array_equal(
        read_idat(tmp_path / "a.idat").means, read_idat(original_path).means
    )
    assert not recwarn


def make_content_fault(transform):
    return lambda study: study.get_idat_path(3).write_bytes(
        transform(study.get_idat_path(3).read_bytes())
    )


def make_constant_means_fault(value):
    def inject_fault(study):
        for channel in ("Grn", "Red"):
            edit_idat(
                study.get_idat_path(3, channel), means=lambda means: np.full_like(means, value)
            )

    return inject_fault


def swap_channels(study):
    green_path, red_path = study.get_idat_path(3), study.get_idat_path(3, "Red")
    green_content = green_path.read_bytes()
    green_path.write_bytes(red_path.read_bytes())
    red_path.write_bytes(green_content)


def add_duplicate_id(study):
    (study.idats / "again").mkdir()
    for channel in ("Grn", "Red"):
        shutil.copy(
            study.get_idat_path(4, channel),
            study.idats / "again" / study.get_idat_path(3, channel).name,
        )


def shift_addresses(study):
    for channel in ("Grn", "Red"):
        edit_idat(study.get_idat_path(3, channel), addresses=lambda addresses: addresses + 1)


FAULT_INJECTORS = {
    "is truncated": make_content_fault(lambda content: content[: len(content) // 2]),
    "is empty": make_content_fault(lambda content: b""),
    "is not an IDAT": make_content_fault(lambda content: b"<html>Not found</html>"),
    "encrypted": make_content_fault(lambda content: b"IDAT\x01\0\0\0\x08" + content[9:]),
    "truncated or corrupt gzip": make_content_fault(lambda content: gzip.compress(content)[:-9]),
    "declares 2,000,000,000 addresses": make_content_fault(
        lambda content: content[:136] + struct.pack("<i", 2 * 10**9) + content[140:]
    ),
    "is unpaired": lambda study: study.get_idat_path(3, "Red").unlink(),
    "two different arrays": lambda study: shutil.copy(
        study.get_idat_path(4, "Red"), study.get_idat_path(3, "Red")
    ),
    "swapped channels": swap_channels,
    "no usable signal": make_constant_means_fault(0),
    "zero or equal": make_constant_means_fault(500),
    "Duplicate id": add_duplicate_id,
    "are not those of": shift_addresses,
}


@pytest.mark.slow
@pytest.mark.parametrize("expected_message", FAULT_INJECTORS)
def test_run_reports_invalid_array_and_continues(expected_message, study, cli):
    original_contents = {
        study.get_idat_path(3, channel): study.get_idat_path(3, channel).read_bytes()
        for channel in ("Grn", "Red")
    }
    FAULT_INJECTORS[expected_message](study)
    result = cli(*study.run_arguments)
    reason = gpumeth.samples(study.store).loc[study.ids[3], "import_reason"]
    assert result.code == 3 and reason in result.err
    assert expected_message in reason and study.get_idat_path(3).name in reason
    assert_same_values(
        read_layer(study.store), read_layer(study.normalized_store).drop(columns=study.ids[3])
    )
    assert read_layer(study.store)[study.ids[3]].isna().all()
    assert gpumeth.verify(study.store).empty

    shutil.rmtree(study.idats / "again", ignore_errors=True)
    for path, content in original_contents.items():
        path.write_bytes(content)
    rerun_result = cli(*study.run_arguments)
    assert rerun_result.code == 0 and "1 sample done, 13 already there" in rerun_result.out
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store))


@pytest.mark.slow
def test_run_succeeds_after_excluding_failed_sample(study, cli):
    study.get_idat_path(3).write_bytes(b"")
    assert [cli(*study.run_arguments).code, cli(*study.run_arguments).code] == [3, 3]
    gpumeth.samples(study.store, exclude=study.ids[3])
    assert cli(*study.run_arguments).code == 0


def test_run_without_readable_input_creates_no_store(study, cli):
    study.get_idat_path(0).write_bytes(b"")
    result = cli("run", study.get_idat_path(0), "--store", study.store)
    assert result.code == 2 and f"{study.get_idat_path(0)} is empty" in result.err
    assert not study.store.exists()


def test_read_idat_validates_sizes_before_allocation(study):
    make_content_fault(
        lambda content: content[:136] + struct.pack("<i", 4_999_999) + content[140:]
    )(study)
    tracemalloc.start()
    with pytest.raises(gpumeth.GpumethError, match="truncated"):
        read_idat(study.get_idat_path(3))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200_000


@given(st.integers(0, 400), st.binary(max_size=8), st.booleans())
def test_read_idat_fuzzing_raises_only_gpumeth_error(
    tmp_path_factory, offset, replacement, truncate
):
    content = encode_idat(Idat(np.arange(12), np.arange(12), np.ones(12), "123", "A"), np.zeros(12))
    path = tmp_path_factory.getbasetemp() / "fuzzed.idat"
    path.write_bytes(
        content[:offset] + replacement + (b"" if truncate else content[offset + len(replacement) :])
    )
    with suppress(gpumeth.GpumethError):
        idat = read_idat(path)
        assert len(idat.addresses) == len(idat.means) == len(idat.bead_counts) > 0


@pytest.mark.parametrize("is_valid", [True, False])
def test_read_idat_streams_gzip_members_to_last_checksum(is_valid, tmp_path):
    idat = Idat(np.arange(900), np.arange(900) * 7, np.arange(900) % 9, "123", "A", "chip", "date")
    content = encode_idat(idat, np.zeros(900)) + bytes(2**21)
    compressed = bytearray(gzip.compress(content[:5000]) + gzip.compress(content[5000:]))
    compressed[-8] ^= not is_valid
    (path := tmp_path / "a.idat.gz").write_bytes(compressed)
    if is_valid:
        np.testing.assert_equal(vars(read_idat(path)), vars(idat))
    else:
        with pytest.raises(gpumeth.GpumethError, match="truncated or corrupt gzip"):
            read_idat(path)


def test_run_discovers_idats_in_mixed_layouts(study, tmp_path):
    """Cover gzip, upper case, GEO prefixes, duplicates, symlinks and a directory per channel."""
    input_directory = tmp_path / "mixed"
    for directory in ("a/b", "green", "red", "copy"):
        (input_directory / directory).mkdir(parents=True)
    for channel, directory in (("Grn", "green"), ("Red", "red")):
        compressed = gzip.compress(study.get_idat_path(0, channel).read_bytes())
        (input_directory / f"a/b/GSM1_{study.ids[0]}_{channel}.idat.gz").write_bytes(compressed)
        shutil.copy(
            study.get_idat_path(1, channel),
            input_directory / f"a/{study.ids[1]}_{channel.upper()}.IDAT",
        )
        (input_directory / f"a/._{study.ids[1]}_{channel}.idat").write_bytes(b"resource fork")
        shutil.copy(study.get_idat_path(2, channel), input_directory / directory)
        shutil.copy(study.get_idat_path(3, channel), input_directory / "copy")
        (input_directory / study.get_idat_path(3, channel).name).symlink_to(
            study.get_idat_path(3, channel)
        )
    (input_directory / "a/loop").symlink_to(input_directory)
    result = gpumeth.run(
        input_directory, store=study.store, manifest=study.manifest, samples=study.sheet
    )
    assert list(result["status"]) == ["ok"] * 4
    betas = read_layer(study.store).rename(columns=lambda name: name.removeprefix("GSM1_"))
    assert_same_values(read_layer(study.normalized_store), betas)
    assert gpumeth.samples(study.store)["age"].notna().all()


@pytest.mark.slow
def test_rerun_accepts_moved_and_rejects_modified_idats(study, cli):
    for channel in ("Grn", "Red"):
        edit_idat(study.get_idat_path(2, channel), means=lambda means: means // 2)
    original_betas = read_layer(study.normalized_store)
    result = cli("run", study.idats, "--store", study.normalized_store)
    assert result.code == 3 and "13 already there, 1 failed" in result.out
    assert f"already has a different sample named {study.ids[2]}" in result.err
    assert_same_values(read_layer(study.normalized_store), original_betas)
    arguments = study.get_idat_path(2), "--store", study.normalized_store, "--prefix", "rescan_"
    assert cli("run", *arguments).code == 0
    assert read_layer(study.normalized_store).columns[-1] == f"rescan_{study.ids[2]}"


def test_run_reports_missing_manifest_once(study, cli, empty_cache):
    result = cli("run", study.idats, "--store", study.store)
    assert result.code == 2 and result.err.count("--manifest") == 1 and "to 13 more" in result.err
