"""noob, SWAN, dasen and the other methods, against R's output or a reference implementation."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpumeth
import reference_preprocessing
from gpumeth.engine.devices import Device
from gpumeth.io.idat.codec import Idat
from gpumeth.methods.normalization import gmqn, noob
from gpumeth.methods.normalization.config import METHODS
from gpumeth.methods.normalization.distribution import Distributions
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.probe_groups import build_probe_design
from gpumeth.methods.normalization.reference import BUILT_IN_REFERENCE
from gpumeth.methods.normalization.scans import Scans
from gpumeth.store.writer import StoreWriter
from gpumeth_kernels.arrays import to_host
from gpumeth_kernels.interpolation import interpolate_columns, write_quantiles
from support import assert_same_values, edit_idat, read_layer, read_table, write_idat

PREPROCESSING_METHODS = [name for name in METHODS if name not in ("gmqn+bmiq", "gmqn", "bmiq")]


def compute_betas(data, method, device="cpu", **options):
    result = gpumeth.normalize(data, method=method, mask=False, device=device, **options)
    return result["beta"].to_pandas()


def assert_close(actual, expected, tolerance):
    if isinstance(expected, pd.DataFrame):
        actual = actual.loc[expected.index, expected.columns]
    assert np.abs(np.asarray(actual) - np.asarray(expected)).max() <= tolerance


@pytest.fixture(scope="module")
def real_controls(data_directory):
    """The control signals of the 12 melon arrays."""
    annotation = read_table(data_directory / "manifests/HM450.controls.csv.gz")
    tables = {
        f"control_{colour}": read_table(
            data_directory / f"matrices/melon_HM450/controls_{suffix}.csv.gz"
        )
        for colour, suffix in (("green", "grn"), ("red", "red"))
    }
    annotation = annotation.loc[tables["control_red"]["ProbeID"]]
    return xr.Dataset(
        {name: (("control", "sample"), t.iloc[:, 1:].to_numpy()) for name, t in tables.items()},
        {
            "sample": list(tables["control_red"].columns[1:]),
            "control_type": ("control", annotation["Type"].to_numpy()),
            "control_name": ("control", annotation["Name"].to_numpy()),
        },
    )


@pytest.fixture(scope="module")
def melon_dataset(data_directory, real_controls):
    directory = data_directory / "matrices/melon_HM450"
    probes = read_table(directory / "probes.csv.gz")
    layers = {
        name: read_table(directory / f"{name}ylated.csv.gz").rename_axis(
            index="probe", columns="sample"
        )
        for name in ("meth", "unmeth")
    }
    codes = probes["COLOR_CHANNEL"].map({"Grn": 5, "Red": 9}).fillna(2).astype(np.uint8)
    codes = codes.loc[layers["meth"].index].to_numpy()
    return xr.Dataset(layers, {"probe_code": ("probe", codes)}).merge(real_controls)


@pytest.fixture(scope="module")
def simulated_arrays(real_controls, tmp_path_factory):
    """24 simulated arrays with real controls, CpG counts, and X and Y; every other is female."""
    store = tmp_path_factory.mktemp("arrays") / "s"
    gpumeth.simulate(samples=24, probes=3000, store=store, device="cpu")
    data = gpumeth.open(store)[["meth", "unmeth", "flags", "oob_meth", "oob_unmeth"]].load()
    data = data.sel(probe=data["probe_code"] < 16)
    data = data.sel(type1_probe=data["probe"][data["probe_code"] & 1 > 0].to_numpy())
    rng, probe_count = np.random.default_rng(0), data.sizes["probe"]
    controls = real_controls.isel(sample=np.arange(24) % 12).assign_coords(sample=data["sample"])
    controls = (controls * rng.uniform(0.95, 1.05, (controls.sizes["control"], 24))).round()
    chromosomes = rng.choice(["chr1", "chrX", "chrY"], probe_count, p=[0.9, 0.07, 0.03])
    for name in ("meth", "unmeth"):
        data[name][chromosomes == "chrY", ::2] = rng.integers(
            100, 300, 12 * (chromosomes == "chrY").sum()
        ).reshape(-1, 12)
    return data.assign(controls.data_vars).assign_coords(
        probe_chromosome=("probe", chromosomes),
        probe_cpg_count=("probe", rng.integers(0, 5, probe_count)),
    )


def get_signals_and_masks(data):
    """Return M, U, and the masks of green, red and type II probes."""
    codes = data["probe_code"].to_numpy()
    signals = (data[name].to_numpy().astype(float) for name in ("meth", "unmeth"))
    return *signals, *((codes & bit) > 0 for bit in (4, 8, 2))


def get_out_of_band_signals(data):
    _, _, green, red, type2 = get_signals_and_masks(data)
    layers = data["oob_meth"], data["oob_unmeth"]
    return [
        np.vstack([layer[is_opposite[~type2]] for layer in layers]).astype(float)
        for is_opposite in (red, green)
    ]


def get_control_tables(data):
    names = data["control_name"].to_numpy()
    tables = (pd.DataFrame(data[f"control_{c}"].to_numpy(), names) for c in ("green", "red"))
    return *tables, data["control_type"].to_numpy()


def test_interpolate_matches_numpy(xp):
    rng = np.random.default_rng(0)
    knots = np.unique(rng.lognormal(5, 3, 3000).astype(np.float32))
    knot_values = rng.random(len(knots), np.float32)
    values = np.concatenate([knots, rng.lognormal(5, 4, 6000), [np.nan, -1, 1e30]], dtype="f4")
    functions = {0: (knots[::7], knot_values[::7]), 2: (knots, knot_values)}
    mapped = xp.asarray(np.tile(values, (3, 1)))
    interpolate_columns(mapped, xp.arange(len(values), dtype="i4"), functions)
    expected = [np.interp(values, *functions[0]), values, np.interp(values, *functions[2])]
    np.testing.assert_allclose(to_host(mapped), expected, atol=1e-7)


def test_write_quantiles_ignores_non_finite_values(xp):
    rows = np.random.default_rng(0).normal(0, 1e3, (3, 500)).astype(np.float32)
    rows[1, :4], rows[2] = (np.nan, np.inf, -np.inf, -np.inf), np.nan
    out = xp.zeros((3, 502), np.float32)
    write_quantiles(xp.asarray(np.sort(rows)), out, 1)
    expected = np.zeros((3, 502))
    expected[0, 1:-1], expected[2, 1:-1] = np.sort(rows[0]), np.nan
    expected[1, 1:-1] = np.quantile(rows[1, 4:].astype(float), np.linspace(0, 1, 500))
    np.testing.assert_allclose(to_host(out), expected, rtol=1e-6)


@pytest.mark.slow
def test_noob_signals_match_minfi(data_directory, expected_directory, hm450_manifest, tmp_path):
    for colour, name in (("Grn", "green"), ("Red", "red")):
        table = read_table(data_directory / f"matrices/minfiData_HM450_sub/{name}.csv.gz")
        for sample, means in table.items():
            idat = Idat(means.index.to_numpy(), means.to_numpy(), np.full(len(means), 10))
            write_idat(tmp_path / f"in/{sample}_{colour}.idat", idat)
    gpumeth.import_arrays(tmp_path / "in", store=tmp_path / "s", manifest=hm450_manifest)
    dataset = gpumeth.open(tmp_path / "s")
    controls = pd.DataFrame({"control_type": dataset["control_type"].to_numpy()})
    codes = dataset["probe_code"].to_numpy()
    layout = PlatformLayout(
        dataset.indexes["probe"].copy, codes, Device(), lambda _: None, controls
    )
    minfi_signals = [
        read_table(expected_directory / f"real/minfiData_noob_{letter}.csv.gz") for letter in "MU"
    ]
    rows = dataset.indexes["probe"].get_indexer(minfi_signals[0].index)
    samples = dataset.sel(sample=list(minfi_signals[0]))
    layers = {name: np.ascontiguousarray(values.T) for name, values in samples.items()}
    control_signals = np.stack([layers["control_green"], layers["control_red"]], 1, dtype=float)
    out_of_band, codes = (layers["oob_meth"], layers["oob_unmeth"]), np.zeros(len(layers["meth"]))
    scans = Scans(layers["meth"], layers["unmeth"], out_of_band, control_signals, codes)
    noob.correct_signals(scans, layout)
    for signals, table in zip(scans.signals, minfi_signals, strict=True):
        assert_close(signals[:, rows].T / table, 1, 1e-4)


@pytest.mark.slow
def test_noob_from_idat_matches_minfi(
    data_directory, expected_directory, hm27_manifest, device, tmp_path
):
    options = {"manifest": hm27_manifest, "method": "noob", "mask": False, "device": device}
    gpumeth.run(data_directory / "idat/HM27", store=tmp_path / "s", **options)
    expected_betas = read_table(expected_directory / "real/HM27_noob_beta.csv.gz")
    # minfi's manifest reads a few probes in the other colour.
    minfi_channels = read_table(data_directory / "manifests/HM27.minfi_design.csv.gz")["Color"]
    channels = gpumeth.open(tmp_path / "s")["probe_channel"].to_pandas()
    is_same_channel = channels[expected_betas.index] == minfi_channels[expected_betas.index]
    assert (~is_same_channel).sum() == 4
    assert_close(read_layer(tmp_path / "s"), expected_betas[is_same_channel], 1e-4)


def test_swan_matches_minfi(melon_dataset, expected_directory, device):
    probes = read_table(expected_directory / "real/melon_swan_subset.csv.gz")
    expected_betas = read_table(expected_directory / "real/melon_swan_beta.csv.gz")

    def run_swan(counts):
        subset = melon_dataset.sel(probe=probes.index.to_numpy())
        subset = subset.assign_coords(probe_cpg_count=("probe", counts))
        return compute_betas(subset, "swan", device)

    # With no other probe eligible, the selected subset equals R's.
    assert_close(run_swan((probes["n_cpg"] * probes["in_subset"]).to_numpy()), expected_betas, 1e-5)
    differences = (run_swan(probes["n_cpg"].to_numpy()) - expected_betas).abs().to_numpy()
    assert np.nanmean(differences) < 0.03


def test_dasen_matches_watermelon(melon_dataset, expected_directory, device):
    expected_betas = read_table(expected_directory / "real/melon_dasen_beta.csv.gz")
    assert_close(compute_betas(melon_dataset, "dasen", device), expected_betas, 2e-4)


def test_dasen_offsets_match_watermelon(melon_dataset, expected_directory):
    expected_offsets = read_table(expected_directory / "real/melon_dasen_offsets.csv")
    samples = melon_dataset.sel(sample=expected_offsets.index.to_numpy())
    meth, unmeth, _, _, type2 = get_signals_and_masks(samples)

    def find_modes(signals):
        distributions = Distributions.from_sorted(np.sort(signals.T))
        return np.array([distributions[row].find_mode(0, 5000)[0] for row in range(len(signals.T))])

    for signals, name in ((meth, "offset_M"), (unmeth, "offset_U")):
        offsets = find_modes(signals[~type2]) - find_modes(signals[type2])
        assert_close(offsets, expected_offsets[name], 1)


def test_quantile_matches_reference(melon_dataset, device):
    meth, unmeth, _, _, type2 = get_signals_and_masks(melon_dataset)
    for signals, rows in itertools.product((meth, unmeth), (type2, ~type2)):
        signals[rows] = reference_preprocessing.normalize_quantiles(signals[rows])
    assert_close(compute_betas(melon_dataset, "quantile", device), meth / (meth + unmeth), 1e-6)


def test_illumina_matches_reference(melon_dataset, device):
    meth, unmeth, _, red, type2 = get_signals_and_masks(melon_dataset)
    *tables, types = get_control_tables(melon_dataset)
    levels = [
        table[np.isin(types, control_types)].mean().to_numpy()
        for table, control_types in zip(
            tables, (["NORM_C", "NORM_G"], ["NORM_A", "NORM_T"]), strict=True
        )
    ]
    gains = np.mean(levels) / np.array(levels)
    backgrounds = np.array([np.sort(table[types == "NEGATIVE"], axis=0)[30] for table in tables])
    meth, unmeth = (
        ((signals - backgrounds[colour]) * gains[colour]).clip(0)
        for signals, colour in ((meth, red * 1), (unmeth, (red | type2) * 1))
    )
    expected = meth / (meth + unmeth + 100)
    assert_close(compute_betas(melon_dataset, "illumina", device), expected, 1e-6)


@pytest.mark.slow
def test_enmix_matches_reference(simulated_arrays):
    data = simulated_arrays.isel(sample=[1])
    meth, unmeth, green, red, type2 = get_signals_and_masks(data)
    green_groups = [(meth, green), (unmeth, green), (meth, type2)]
    groups = [*green_groups, (meth, red), (unmeth, red), (unmeth, type2)]
    curves = []
    for index, (signals, rows) in enumerate(groups):
        out_of_band = get_out_of_band_signals(data)[index // 3][:, 0]
        curves.append(reference_preprocessing.fit_enmix(signals[rows, 0], out_of_band))
        signals[rows, 0] = curves[-1](signals[rows, 0])
    green_controls, red_controls, types = get_control_tables(data)
    names = green_controls.index[np.isin(types, ["NORM_C", "NORM_G"])]
    paired_names = names.str.replace("C", "T").str.replace("G", "A")
    x = curves[2](green_controls[0][names].to_numpy())
    y = curves[5](red_controls[0][paired_names].to_numpy())
    slope, intercept = np.polyfit(np.log(x), np.log(y), 1)
    for signals, rows in green_groups:
        signals[rows] = np.exp(intercept + slope * np.log(signals[rows]))
    assert_close(compute_betas(data, "enmix"), meth / (meth + unmeth), 1e-3)


@pytest.mark.parametrize("sample_count", [12, 24])
def test_funnorm_matches_reference(sample_count, simulated_arrays):
    data = simulated_arrays.isel(sample=slice(sample_count))
    meth, unmeth, *type_masks = get_signals_and_masks(data)
    controls = reference_preprocessing.build_control_matrix(
        *get_control_tables(data), *get_out_of_band_signals(data)
    )
    assert controls.shape[1] == 42
    x, y = (data["probe_chromosome"].to_numpy() == name for name in ("chrX", "chrY"))
    sex_slices = [slice(0, None, 2), slice(1, None, 2)]
    for signals in (meth, unmeth):
        for rows in (type_mask & ~x & ~y for type_mask in type_masks):
            signals[rows] = reference_preprocessing.apply_funnorm(signals[rows], controls)
        for sample_slice in sex_slices if sample_count > 20 else [slice(None)]:
            signals[x, sample_slice] = reference_preprocessing.apply_funnorm(
                signals[x, sample_slice], controls[sample_slice]
            )
        for sample_slice in sex_slices:
            signals[y, sample_slice] = reference_preprocessing.normalize_quantiles(
                signals[y, sample_slice]
            )
    with np.errstate(invalid="ignore"):  # a probe can be the minimum in both signals
        actual, expected = compute_betas(data, "raw+funnorm"), meth / (meth + unmeth)
    is_defined = ~np.isnan(expected)
    np.testing.assert_array_equal(actual.notna(), is_defined)
    assert_close(actual.where(is_defined, 0)[~y], np.nan_to_num(expected)[~y], 1e-4)
    assert_close(actual[y], expected[y], 0.01)  # its target has 500 points, not one per probe


def test_swan_after_gmqn_uses_mapped_signals(simulated_arrays):
    signals = (np.ascontiguousarray(simulated_arrays[name].T) for name in ("meth", "unmeth"))
    design = build_probe_design(simulated_arrays["probe_code"].to_numpy(), Device())
    mapped = gmqn.apply_published_map(*signals, design, BUILT_IN_REFERENCE)
    intermediate = simulated_arrays.assign(
        meth=(("probe", "sample"), mapped.meth.T), unmeth=(("probe", "sample"), mapped.unmeth.T)
    )
    assert_same_values(
        compute_betas(simulated_arrays, "gmqn+swan", map="published"),
        compute_betas(intermediate, "swan"),
    )


@pytest.mark.parametrize(
    "method", ["noob", "enmix+quantile", "illumina", "swan", "dasen", "funnorm"]
)
def test_gpu_operation_counts_do_not_grow_with_arrays(method, simulated_arrays, fake_cupy):
    counts = []
    for array_count in (4, 8):
        fake_cupy.operation_counts.clear()
        data = simulated_arrays.isel(sample=slice(array_count)).copy(deep=True)
        data["meth"][:40, 1::2] = np.nan
        result = gpumeth.normalize(data, method=method, device="gpu")
        assert (result["beta_status"] == "ok").all()
        counts.append(dict(fake_cupy.operation_counts))
    assert counts[0] == counts[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", PREPROCESSING_METHODS)
def test_normalize_invariant_to_order_and_failed_array(method, simulated_arrays, device):
    valid_arrays = simulated_arrays.isel(sample=slice(5)).copy(deep=True)
    valid_arrays["meth"][:40, 1] = np.nan
    before = valid_arrays.copy(deep=True)
    expected = compute_betas(valid_arrays, method)
    assert expected.notna().to_numpy().mean() > 0.99
    xr.testing.assert_identical(valid_arrays, before)
    invalid_array = xr.full_like(simulated_arrays.isel(sample=[9]), 1)
    order = np.random.default_rng(0).permutation(valid_arrays.sizes["probe"])
    mixed = xr.concat([valid_arrays, invalid_array], "sample").isel(
        probe=order, sample=[4, 5, 2, 3, 0, 1]
    )
    result = gpumeth.normalize(mixed, method=method, mask=False, device=device)
    actual = result["beta"].to_pandas()
    np.testing.assert_allclose(actual.loc[expected.index, expected.columns], expected, atol=2e-6)
    assert list(result["beta_status"] == "failed") == [False, True, *[False] * 4]
    assert result["beta_reason"][1].item() and actual.iloc[:, 1].isna().all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["noob", "enmix+quantile", "funnorm"])
def test_run_reports_zero_and_constant_scans(method, study, cli):
    for index, colour in itertools.product((0, 1), ("Grn", "Red")):
        constant_signal = np.full(1, 500 * index, np.uint16)
        path = study.get_idat_path(index, colour)
        edit_idat(path, means=lambda m: np.where(m > 15_000, m, constant_signal))  # noqa: B023
    result = cli(*study.run_arguments, "--method", method)
    assert result.code == 3 and "nearly all equal" in result.err
    assert list(read_layer(study.store).dropna(axis=1, how="all").columns) == study.ids[2:]


def list_target_directories(store):
    return sorted(path.name for path in store.glob("target_*_value"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["illumina", "noob+dasen", "funnorm"])
def test_new_arrays_use_saved_target(method, study, cli):
    options = {"store": study.store, "manifest": study.manifest}
    gpumeth.run([study.get_idat_path(n) for n in range(8)], method=method, **options)
    initial_betas, initial_targets = read_layer(study.store), list_target_directories(study.store)
    in_memory = gpumeth.normalize(gpumeth.open(study.store), method=method)["beta"].to_pandas()
    assert_same_values(in_memory, initial_betas)

    # A copy of a scan gets the same values, regardless of the arrays added in between.
    for colour in ("Grn", "Red"):
        shutil.copy(study.get_idat_path(0, colour), study.idats / f"again_{colour}.idat")
    gpumeth.run([study.get_idat_path(n) for n in range(8, 14)], **options)
    gpumeth.run(study.idats / "again_Grn.idat", **options)
    extended_betas = read_layer(study.store)
    assert_same_values(extended_betas, initial_betas)
    np.testing.assert_array_equal(extended_betas["again"], initial_betas[study.ids[0]])
    assert cli("samples", study.store, "--remove", study.ids[1]).code == 0
    assert cli("normalize", study.store, "--method", method).code == 0
    assert_same_values(read_layer(study.store), extended_betas.drop(columns=study.ids[1]))

    assert cli("normalize", study.store, "--refit").code == 0
    assert not read_layer(study.store)[study.ids[0]].equals(initial_betas[study.ids[0]])
    assert cli("verify", study.store).code == 0
    assert cli("normalize", study.store).code == 0
    targets = list_target_directories(study.store)
    assert len(targets) == 1 and targets != initial_targets
    assert xr.open_zarr(study.store)["beta"].shape[1] == 15


@pytest.mark.slow
@pytest.mark.parametrize("commit_count", [0, 1, 2])
def test_interrupted_rebuild_keeps_layer_and_resumes(commit_count, study, monkeypatch):
    old_layer = read_layer(study.normalized_store)
    counter, original_commit = itertools.count(), StoreWriter.commit

    def commit_or_interrupt(writer):
        if next(counter) >= commit_count:
            raise KeyboardInterrupt
        original_commit(writer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "commit", commit_or_interrupt)
        gpumeth.normalize(study.normalized_store, method="dasen", overwrite=True)
    assert_same_values(read_layer(study.normalized_store), old_layer)
    gpumeth.normalize(study.normalized_store, method="dasen", overwrite=True)
    expected = gpumeth.normalize(gpumeth.open(study.normalized_store), method="dasen")
    assert_same_values(read_layer(study.normalized_store), expected["beta"].to_pandas())


@pytest.mark.slow
def test_missing_input_error_lists_usable_methods(study, cli, tmp_path):
    for name in ("meth", "unmeth"):
        table = read_layer(study.normalized_store, name).add_prefix("table")
        table.to_csv(tmp_path / f"{name}.csv")
    tables = ("--meth", tmp_path / "meth.csv", "--unmeth", tmp_path / "unmeth.csv")
    assert cli("import", *tables, "--store", study.store, "--manifest", study.manifest).code == 0
    for method, missing_input in (("noob", "out-of-band"), ("illumina", "control probes")):
        result = cli("normalize", study.store, "--method", method)
        error_message, usable_methods = " ".join(result.err.split()).split("would work")
        assert result.code == 2 and missing_input in error_message
        assert "dasen" in usable_methods and "noob" not in usable_methods
    assert cli(*study.run_arguments, "--method", "noob").code == 0
    reasons = gpumeth.samples(study.store)["beta_reason"].dropna()
    assert len(reasons) == 14 and reasons.str.contains("noob needs IDAT files").all()


@pytest.mark.slow
def test_swan_reads_cpg_counts_from_store_or_manifest(study, tmp_path):
    dataset = gpumeth.open(study.normalized_store)
    counts = pd.Series(np.arange(dataset.sizes["probe"]) % 5)
    columns = {
        "IlmnID": dataset["probe"],
        "AddressA_ID": dataset["probe_address_a"],
        "AddressB_ID": dataset["probe_address_b"].to_numpy().astype(str),
        "Color_Channel": dataset["probe_channel"],
        "AlleleA_ProbeSeq": counts.map(lambda count: "A" + "R" * count),
        "AlleleB_ProbeSeq": counts.map(lambda count: "CG" * (count + 1)),
    }
    manifest = tmp_path / "sequences.csv"
    pd.DataFrame(columns).replace({"AddressB_ID": {"0": ""}}).to_csv(manifest, index=False)
    with_counts = dataset.assign_coords(probe_cpg_count=("probe", counts))
    gpumeth.normalize(
        study.normalized_store, method="gmqn+swan", mask=False, manifest=manifest, overwrite=True
    )
    assert_same_values(read_layer(study.normalized_store), compute_betas(with_counts, "gmqn+swan"))
    gpumeth.run(study.idats, store=study.store, method="gmqn+swan", mask=False, manifest=manifest)
    without_controls = with_counts.drop_dims("control")  # as in this manifest
    assert_same_values(read_layer(study.store), compute_betas(without_controls, "gmqn+swan"))


@pytest.mark.slow
def test_merged_store_fits_new_target(study, cli, tmp_path):
    source_stores = [tmp_path / "first", tmp_path / "second"]
    files = [study.get_idat_path(n) for n in range(8)]
    for source_store, source_files in zip(source_stores, (files[:4], files[4:]), strict=True):
        gpumeth.run(source_files, store=source_store, method="dasen", manifest=study.manifest)
    assert "normalize after merging" in cli("merge", *source_stores, "--store", study.store).err
    gpumeth.normalize(study.store, method="dasen")
    gpumeth.run(files, store=tmp_path / "combined", method="dasen", manifest=study.manifest)
    assert_same_values(read_layer(study.store), read_layer(tmp_path / "combined"))


@pytest.mark.slow
def test_fit_target_excludes_qc_failures(study, tmp_path):
    for colour in ("Grn", "Red"):
        edit_idat(study.get_idat_path(5, colour), means=lambda means: means // 30)
    options = {"method": "quantile", "manifest": study.manifest}
    gpumeth.run([study.get_idat_path(n) for n in range(6)], store=study.store, **options)
    gpumeth.run([study.get_idat_path(n) for n in range(5)], store=tmp_path / "good", **options)
    assert_same_values(read_layer(study.store), read_layer(tmp_path / "good"))


def test_normalize_rejects_invalid_method_and_options(melon_dataset, study):
    for method, expected_message in (
        ("swan", "CpG counts"),
        ("swan+noob", "at most one of each"),
        ("illumina+dasen", "only bmiq"),
        ("noob+", "Choose from"),
    ):
        with pytest.raises(gpumeth.GpumethError, match=expected_message):
            gpumeth.normalize(melon_dataset, method=method)
    with pytest.raises(gpumeth.GpumethError, match="has none"):
        gpumeth.normalize(study.normalized_store, refit=True)
    with pytest.raises(gpumeth.GpumethError, match="needs 2 or more usable"):
        gpumeth.run(
            study.get_idat_path(0), store=study.store, manifest=study.manifest, method="quantile"
        )
    assert "beta" not in gpumeth.open(study.store)
