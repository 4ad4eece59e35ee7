"""Quality control: injected faults are detected, and later steps exclude the failed samples."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.sparse.csgraph import connected_components

import gpumeth
from gpumeth import GpumethError
from gpumeth.engine.executor import Engine
from gpumeth.io.idat.codec import read_idat
from gpumeth.methods.quality_control import identity
from gpumeth.methods.quality_control.checks import CHECKS, QcThresholds, evaluate_checks
from gpumeth.methods.quality_control.controls import (
    LIMITS,
    compute_control_metrics,
    find_bead_groups,
)
from gpumeth.methods.quality_control.sex import predict_sex
from gpumeth.store.reader import Store
from gpumeth.store.writer import open_writer
from support import edit_idat, read_table, snapshot_files

COLOURS = ("Grn", "Red")


def import_study(study, **options):
    options = {"samples": study.sheet, "manifest": study.manifest} | options
    gpumeth.import_arrays(study.idats, store=study.store, **options)
    return study.store


def scale_idat(path, factor):
    edit_idat(path, means=(read_idat(path).means * factor).astype(np.uint16))


def simulate_rescan(study, source, target):
    """Overwrite the IDAT files of sample `target` with a noisy copy of those of `source`."""
    rng = np.random.default_rng(target)
    for colour in COLOURS:
        means = read_idat(study.get_idat_path(source, colour)).means
        noisy = (means * rng.uniform(0.85, 1, len(means))).astype(np.uint16)
        edit_idat(study.get_idat_path(target, colour), means=noisy)


def make_sample_sheet(study, indices, **columns):
    return pd.DataFrame({"sample_id": [study.ids[n] for n in indices], **columns})


def get_sample_indices(study, mask):
    return sorted(study.ids.index(name) for name in mask.index[mask])


def export_sample_ids(store, directory, **options):
    gpumeth.export(store, directory / "betas.csv", probes=["cg90000001"], **options)
    return list(read_table(directory / "betas.csv").columns)


def get_opposite_sex(study, index):
    return {"F": "male", "M": "female"}[read_table(study.sheet)["sex"][study.ids[index]]]


@pytest.mark.slow
def test_qc_metrics_match_reference_formulas(study, device):
    table = gpumeth.qc(import_study(study), device=device)
    assert list(table.columns[:2]) == ["passed", "reasons"]
    assert table["passed"].all()
    assert (table["notes"] == "").all()
    assert table["person"].nunique() == 14
    assert table["sex"].to_dict() == read_table(study.sheet)["sex"].to_dict()
    assert table[[f"control_{name}" for name in LIMITS]].notna().all(axis=None)

    store = Store(study.store)
    probes, controls = store.read_axis("probe"), store.read_axis("control")
    sample_metrics = table.iloc[5]
    meth, unmeth, flags, green, red = (
        store.read_layer(name, np.array([5]))[0]
        for name in ("meth", "unmeth", "flags", "control_green", "control_red")
    )
    total, chromosome = meth + unmeth, probes["probe_chromosome"]
    is_not_y, channel = chromosome != "chrY", probes["probe_channel"]
    is_autosomal = is_not_y & (chromosome != "chrX")
    assert sample_metrics["intensity"] == pytest.approx(np.median(total[is_autosomal]), rel=0.02)
    assert sample_metrics["y"] == np.median(total[~is_not_y])
    levels = [np.median(total[is_autosomal & (channel == colour)]) for colour in COLOURS]
    assert sample_metrics["dye_bias"] == pytest.approx(levels[1] / levels[0])
    assert sample_metrics["detection"] == pytest.approx(1 - (flags[is_not_y] & 1).mean())
    assert sample_metrics["few_beads"] == pytest.approx((flags & 2 > 0).mean())
    negatives = np.array([green, red])[:, controls["control_type"] == "NEGATIVE"]
    counts_by_channel = {"Grn": (2, 0), "Red": (0, 2), "": (1, 1)}
    channel_counts = np.array([counts_by_channel[name] for name in channel])
    background_sd = stats.median_abs_deviation(negatives, axis=1, scale="normal")
    p = stats.norm.sf(
        total, channel_counts @ np.median(negatives, axis=1), channel_counts @ background_sd
    )
    assert sample_metrics["detection_negative"] == pytest.approx((p[is_not_y] < 0.01).mean())


def test_qc_detects_injected_faults(study, cli, tmp_path):
    controls = Store(study.normalized_store).read_axis("control")
    names, addresses = controls["control_name"], controls["control_address"]
    green = read_idat(study.get_idat_path(0))
    is_unconverted = np.isin(green.addresses, addresses[names.str.contains("Conversion I-U|II-")])
    means = np.where(is_unconverted, 12_000, green.means).astype(np.uint16)
    edit_idat(study.get_idat_path(0), means=means)
    sheet = read_table(study.sheet)
    sheet.loc[study.ids[1], "sex"] = get_opposite_sex(study, 1)
    simulate_rescan(study, 4, 5)
    sheet.loc[study.ids[5], "sex"] = sheet.loc[study.ids[4], "sex"]
    for colour in COLOURS:
        for index in (12, 13):  # the second slide
            scale_idat(study.get_idat_path(index, colour), 0.1)
        path = study.get_idat_path(6, colour)
        edit_idat(path, bead_counts=np.where(green.addresses % 4, 9, 2).astype(np.uint8))
        path = study.get_idat_path(7, colour)  # no DNA on a third of the beads
        means = read_idat(path).means
        is_empty = (green.addresses % 3 == 0) & ~np.isin(green.addresses, addresses)
        edit_idat(path, means=np.where(is_empty, means.clip(0, 150), means))
        halved_means = [
            read_idat(study.get_idat_path(index, colour)).means // 2 for index in (8, 9)
        ]
        edit_idat(study.get_idat_path(8, colour), means=halved_means[0] + halved_means[1])
    sheet.loc[study.ids[8], "sex"] = ""
    scale_idat(study.get_idat_path(10, "Red"), 0.05)
    study.get_idat_path(11).write_bytes(b"IDAT")

    result = cli("qc", import_study(study, samples=sheet), "--out", tmp_path / "qc.csv")
    assert result.code == 0
    assert "6 of 14 samples passed" in result.out
    table = read_table(tmp_path / "qc.csv").fillna({"reasons": "", "notes": ""})
    assert get_sample_indices(study, table["passed"]) == [2, 3, 4, 5, 8, 9]
    for column, expected_message, expected_indices in (
        ("reasons", "poor bisulphite conversion", [0]),
        ("reasons", "sex is recorded as", [1]),
        ("reasons", "few beads", [6]),
        ("reasons", "negative controls", [7]),
        ("reasons", "dye bias", [10]),
        ("reasons", "not imported", [11]),
        ("reasons", "dim ", [12, 13]),
        ("notes", "its slide is dim", [12, 13]),
        ("notes", "same genotypes", [4, 5]),
        ("notes", "mixture of DNA", [8]),
    ):
        indices = get_sample_indices(study, table[column].str.contains(expected_message))
        actual_indices = [n for n in indices if n != 10 or expected_indices == [10]]
        assert actual_indices == expected_indices, expected_message
    lenient_result = gpumeth.qc(study.store, ignore="sex,beads", min_intensity=100)
    assert get_sample_indices(study, ~lenient_result["passed"]) == [0, 7, 10, 11]
    assert "sex is recorded as" in lenient_result["notes"][study.ids[1]]


@pytest.mark.slow
def test_qc_failures_are_excluded_until_sheet_is_fixed(study, cli, tmp_path):
    store, mislabelled_id = study.normalized_store, study.ids[3]
    gpumeth.correct(store, method="quantile")
    gpumeth.qc(store)
    true_sex = gpumeth.samples(store)["sex"][mislabelled_id]
    gpumeth.samples(store, update=make_sample_sheet(study, [3], sex=[get_opposite_sex(study, 3)]))
    assert gpumeth.info(store)["failed_qc"] == 1
    assert gpumeth.verify(store).empty
    result = cli("export", store, "--out", tmp_path / "all.parquet")
    expected_message = "1 sample that failed quality control, which --include-failed would add"
    assert f"{expected_message}: {mislabelled_id}" in result.err
    assert mislabelled_id not in export_sample_ids(store, tmp_path)
    assert mislabelled_id in export_sample_ids(store, tmp_path, include_failed=True)
    for flags, sample_count in (((), 13), (("--include-failed",), 14)):
        options = "--out", tmp_path / "result.csv", *flags
        assert f"in {sample_count} samples" in cli("ewas", store, "--test", "case", *options).err
        assert cli("factors", store, "--method", "pca", "-k", 2, *options).code == 0
        assert len(read_table(tmp_path / "result.csv")) == sample_count
    gpumeth.correct(store, method="quantile", include_failed=True)
    assert "--include-failed" in Store(store).format_rebuild_command("beta_quantile")
    gpumeth.normalize(store, method="gmqn", out="again")
    assert Store(store).get_coverage("again").all()

    # In another spelling, since an import does not restore the value that an update replaced.
    corrected_sheet = make_sample_sheet(study, [3], sex=[{"F": "female", "M": "male"}[true_sex]])
    gpumeth.import_arrays(study.idats, store=store, samples=corrected_sheet)
    with pytest.raises(GpumethError, match=f"is stale.*{mislabelled_id}.*gpumeth qc"):
        export_sample_ids(store, tmp_path)
    assert gpumeth.qc(store)["passed"].all()
    assert mislabelled_id in export_sample_ids(store, tmp_path)


@pytest.mark.slow
def test_qc_detects_sample_swaps_and_replicates(study, tmp_path):
    for source, target in ((0, 1), (0, 2), (4, 5)):
        simulate_rescan(study, source, target)
    # Sample 2 has the label of 3 but the DNA of 0. Samples 4 and 5 are true replicates.
    subjects = ["a", "a", "b", "b", "c", "c", *"defghijk"]
    store = import_study(
        study, samples=make_sample_sheet(study, range(14), who=subjects, case=[0, 1] * 7)
    )
    assert gpumeth.qc(store)["passed"].all()
    with pytest.raises(GpumethError, match=r'same subject.*`subject="qc_person"`'):
        gpumeth.ewas(store, test="case")
    assert gpumeth.ewas(store, test="case", subject="qc_person")["p"].notna().any()
    table = gpumeth.qc(store, subject="who")
    assert get_sample_indices(study, table["reasons"].str.contains("another who")) == [2]
    assert get_sample_indices(study, ~table["passed"]) == [2, 3]
    table = gpumeth.samples(store, update=make_sample_sheet(study, [2], who=["a"]))
    assert (table["qc_status"] == "ok").all()
    assert "qc_genotypes" not in table

    genotypes = Store(store).samples["qc_genotypes"][study.ids[3]].encode()
    assert any(genotypes in content for content in snapshot_files(store).values())
    table = gpumeth.samples(store, remove=[study.ids[3], study.ids[4]])
    for identifier in (genotypes, study.ids[3].encode(), study.ids[4].encode()):
        assert not any(identifier in content for content in snapshot_files(store).values())
    assert len(gpumeth.qc(store)) == 12


@pytest.mark.slow
def test_qc_is_incremental_and_compares_merged_stores(study, tmp_path, monkeypatch):
    simulate_rescan(study, 1, 13)
    options = {"manifest": study.manifest}
    first_slide_directory = study.get_idat_path(0).parent
    gpumeth.import_arrays(first_slide_directory, store=study.store, **options)
    gpumeth.qc(study.store)
    before = snapshot_files(study.store)
    gpumeth.qc(study.store)
    assert snapshot_files(study.store) == before

    shutil.copytree(study.store, tmp_path / "a")
    gpumeth.import_arrays(study.get_idat_path(13).parent, store=tmp_path / "b", **options)
    gpumeth.merge([tmp_path / "a", tmp_path / "b"], store=tmp_path / "ab")
    gpumeth.import_arrays(study.idats, store=study.store, **options)
    read_columns, original_read = set(), Store.read_layer

    def spy_read(store, name, columns, *args, **kwargs):
        read_columns.update(columns.tolist())
        return original_read(store, name, columns, *args, **kwargs)

    monkeypatch.setattr(Store, "read_layer", spy_read)
    table = gpumeth.qc(study.store)
    assert read_columns == {12, 13}
    assert get_sample_indices(study, table["person"].duplicated(keep=False)) == [1, 13]
    merged = gpumeth.samples(tmp_path / "ab")
    assert merged["qc_person"].to_dict() == table["person"].to_dict()
    assert merged["qc_detection"].to_dict() == table["detection"].to_dict()


@pytest.mark.slow
def test_qc_preserves_user_qc_columns(study, tmp_path):
    store = import_study(study)
    with open_writer(store) as writer:  # as an earlier release stored a sheet's column
        writer.set_column_values("qc_status", np.arange(14), "failed")
        writer.commit()
    assert len(export_sample_ids(store, tmp_path)) == 14
    assert gpumeth.qc(store)["passed"].all()
    assert (gpumeth.samples(store)["sheet_qc_status"] == "failed").all()
    table = gpumeth.samples(store, update=make_sample_sheet(study, [0], qc_status=["good"]))
    assert list(table.loc[study.ids[0], ["qc_status", "sheet_qc_status"]]) == ["ok", "good"]
    gpumeth.export(store, tmp_path / "samples.csv", layer="samples")
    assert list(gpumeth.samples(store, update=tmp_path / "samples.csv")) == list(table)


def test_qc_flags_failed_and_masked_probes(study, cli, tmp_path):
    (tmp_path / "mask.txt").write_text("cg90000007\ncg90000009\n")
    files = {name: tmp_path / f"{name}.csv" for name in ("out", "probes-out", "good-probes-out")}
    flags = [argument for name, path in files.items() for argument in (f"--{name}", path)]
    assert cli("qc", study.normalized_store, *flags, "--mask", tmp_path / "mask.txt").code == 0
    table, dataset = read_table(files["probes-out"]), gpumeth.open(study.normalized_store)
    is_undetected = (dataset["flags"] & 1).to_pandas()
    is_on_y = dataset["probe_chromosome"].values == "chrY"
    is_male = dataset["sex"].values == "M"
    expected = np.where(
        is_on_y, is_undetected.loc[:, is_male].mean(axis=1), is_undetected.mean(axis=1)
    )
    np.testing.assert_allclose(table["undetected"], expected)
    has_few_beads = table["few_beads"] > 0.1
    is_masked = table.index.isin(["cg90000007", "cg90000009"])
    assert (table["passed"] == ~((expected > 0.1) | has_few_beads | is_masked)).all()
    gpumeth.export(study.normalized_store, tmp_path / "good.csv", probes=files["good-probes-out"])
    assert list(read_table(tmp_path / "good.csv").index) == list(table.index[table["passed"]])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"subject": "donor"}, "no such sample column"),
        ({"ignore": "gender"}, "`ignore` cannot be"),
        ({"min_detection": 95}, "fraction from 0 to 1"),
        ({"min_intensity": -1}, "0 or more"),
        ({"max_probe_failures": 5}, "fraction from 0 to 1"),
    ],
)
def test_qc_rejects_invalid_options(study, options, expected_message):
    with pytest.raises(GpumethError, match=expected_message):
        gpumeth.qc(study.normalized_store, **options)


def test_qc_reports_skipped_checks_for_small_table(tmp_path):
    ids = pd.Index([f"cg{n:08}" for n in range(300)], name="probe_id")
    pd.DataFrame({"one": np.linspace(0, 1, 300)}, ids).to_csv(tmp_path / "betas.csv")
    gpumeth.import_arrays(tmp_path / "betas.csv", store=tmp_path / "s")
    row = gpumeth.qc(tmp_path / "s").iloc[0]
    assert list(row[["passed", "reasons", "notes", "sex", "person"]]) == [True, "", "", "", ""]
    assert row["not_checked"].split(", ") == [check for check in CHECKS if check != "missing"]
    assert row[["beta_count", "missing"]].tolist() == [300, 0]
    assert row["beta_mean"] == pytest.approx(0.5)


def test_identity_search_matches_brute_force(device, monkeypatch):
    monkeypatch.setattr(identity, "_TILE_SIZE", 64)
    rng = np.random.default_rng(1)
    calls = rng.binomial(2, 0.5, (120, 65)).astype(np.uint8)[rng.integers(120, size=300)]
    is_miscalled = rng.random(calls.shape) < 0.09
    calls[is_miscalled] = rng.integers(3, size=is_miscalled.sum())
    calls[rng.random(calls.shape) < 0.12] = 3
    is_called_in_both = (calls[:, None] < 3) & (calls < 3)
    called_count = is_called_in_both.sum(axis=2)
    match_count = (is_called_in_both & (calls[:, None] == calls)).sum(axis=2)
    groups = connected_components((called_count >= 45) & (match_count >= 0.85 * called_count))[1]
    expected = np.unique(groups, return_index=True)[1][groups]
    engine, known_subjects = Engine(device), np.full(300, -1)
    actual = identity.find_first_subject_rows(calls, known_subjects, engine)
    np.testing.assert_array_equal(actual, expected)
    known_subjects[20:] = identity.find_first_subject_rows(calls[20:], known_subjects[20:], engine)
    actual = identity.find_first_subject_rows(calls, known_subjects, engine)
    np.testing.assert_array_equal(actual, expected)


def test_uninformative_genotypes_are_discarded():
    inbred, empty = np.arange(65) % 2 * 2, np.ones(65)
    assert list(identity.encode_genotypes(np.array([inbred, empty], np.uint8))) == ["", ""]


@pytest.mark.parametrize(
    ("y_over_x", "x_methylation", "y_contrast", "expected"),
    [
        (0.76, np.nan, np.nan, "M"),
        (0.04, np.nan, np.nan, "F"),
        (0.32, np.nan, np.nan, "unclear"),
        (0.32, 0.0, 0.8, "M"),  # a tumour that has partly lost Y
        (0.32, 0.5, 0.0, "F"),  # a low-intensity array
        (0.32, 0.3, 0.8, "unclear"),  # a mixture
        (0.04, 0.0, 0.0, "F"),  # a tumour that has lost the inactive X
        (1.2, 0.5, 0.9, "M"),  # XXY
        (np.nan, 0.0, np.nan, "M"),
        (np.nan, 0.17, np.nan, "unclear"),
        (np.nan, 0.5, 0.9, "unclear"),  # imputed Y betas
        (np.nan, np.nan, np.nan, ""),
    ],
)
def test_predict_sex_combines_signals_and_betas(y_over_x, x_methylation, y_contrast, expected):
    metrics = np.array([[1000], [1000 * y_over_x], [x_methylation], [y_contrast]])
    assert predict_sex(*metrics).tolist() == [expected]


def test_evaluate_checks_notes_loss_of_y(study):
    gpumeth.qc(study.normalized_store)
    table = Store(study.normalized_store).samples.iloc[:2].assign(sex="M", qc_sex="F")
    reasons, notes = evaluate_checks(table.assign(qc_x_methylation=[0.02, 0.5]), QcThresholds())
    assert list(reasons) == ["", "sex is recorded as M but looks F"]
    assert ["loss of Y" in note for note in notes] == [True, False]


def test_evaluate_checks_notes_signal_mixture_outlier(study):
    gpumeth.qc(study.normalized_store)
    table = Store(study.normalized_store).samples
    table.loc[study.ids[2], "beta_red_dim_mean"] *= 6
    reasons, notes = evaluate_checks(table, QcThresholds())
    assert not any(reasons)
    assert [n for n, note in enumerate(notes) if "red signal mixture" in note] == [2]


def test_control_metrics_match_formulas_on_real_arrays(data_directory):
    beads = pd.read_csv(data_directory / "manifests/HM450.controls.csv.gz", index_col=0)
    green, red = (
        pd.read_csv(data_directory / f"matrices/minfiData_HM450_sub/{colour}.csv.gz", index_col=0)
        .reindex(beads.index)
        .astype(np.float32)
        for colour in ("green", "red")
    )
    controls = beads.rename(columns={"Type": "control_type", "Name": "control_name"})
    groups = {
        name: indices.astype(np.int32)
        for name, indices in find_bead_groups(controls, "HM450").items()
    }
    actual = compute_control_metrics(
        *(np.ascontiguousarray(signals.T) for signals in (green, red)), groups
    )
    assert all((actual[name] >= limit).all() for name, limit in LIMITS.items())
    converted, unconverted = [22711390, 22795447, 56682500], [46651360, 24637490, 33665449]
    type2_addresses = [43720395, 70664314, 71718498, 30724412]
    for name, expected in {
        "conversion_1_green": green.loc[converted].min() / green.loc[unconverted].max(),
        "conversion_2": red.loc[type2_addresses].min() / green.loc[type2_addresses].max(),
        "staining_red": red.loc[27630314] / red.loc[43603326],
        "target_removal": (green.loc[[63642461, 47640365]].max() + 3000)
        / green.loc[[13643320, 42790394]].max(),
    }.items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-6)


def test_qc_passes_27k_arrays(data_directory, hm27_manifest, tmp_path):
    directories = [data_directory / "idat/HM27", data_directory / "idat/HM27_titration"]
    gpumeth.import_arrays(directories, store=tmp_path / "s", manifest=hm27_manifest)
    table = gpumeth.qc(tmp_path / "s")
    assert list(table["passed"]) == [True] * 10
    # The titrations have high Y signals. From 60% methylation, their X betas allow no call.
    assert "".join(table["sex"].replace("", "-")) == "FFMMM-M--M"
    assert (table["control_conversion_1_green"] > 4).all()


@pytest.mark.slow
def test_qc_passes_450k_arrays_and_predicts_sex(data_directory, hm450_manifest, tmp_path):
    melon = data_directory / "matrices/melon_HM450"
    files = {"meth": "methylated", "unmeth": "unmethylated", "samples": "samples"}
    tables = {option: melon / f"{name}.csv.gz" for option, name in files.items()}
    gpumeth.import_arrays(store=tmp_path / "s", manifest=hm450_manifest, **tables)
    table = gpumeth.qc(tmp_path / "s")
    assert list(table["passed"]) == [True] * 12
    assert table["sex"].to_dict() == read_table(tables["samples"])["sex"].to_dict()
    assert table["person"].nunique() == 12
