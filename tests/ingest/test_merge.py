"""Merging of stores."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpumeth
from fault_injection import kill_at_rename
from support import assert_same_values, read_layer, read_table


def create_beta_store(directory, name, text, **options):
    (directory / f"{name}.csv").write_text(text)
    gpumeth.import_arrays(directory / f"{name}.csv", store=directory / name, **options)
    return directory / name


@pytest.mark.slow
def test_merge_intersects_probes_and_averages_replicates(cli, tmp_path):
    first_store = create_beta_store(
        tmp_path,
        "old",
        "id,A,twice\ncg03,0.3,0.1\ncg01,0.1,0.1\ncg02,0.2,0.1\ncg09,0.9,0.1\n",
        samples=pd.DataFrame({"age": [40], "site": [1]}, ["A"]),
    )
    second_store = create_beta_store(
        tmp_path,
        "new",
        "id,B,C\ncg01_TC11,0.2,\ncg02_BC21,0.7,0.6\ncg01_TC12,0.4,0.8\ncg03_TO11,,1\ncg77_TC11,0,0\n",
        samples=pd.DataFrame({"age": [50], "site": ["north"]}, ["B"]),
    )
    gpumeth.samples(first_store, exclude="twice")
    assert cli("merge", first_store, second_store, "--store", tmp_path / "t").code == 0
    expected = pd.DataFrame(
        {"A": [0.3, 0.1, 0.2], "B": [np.nan, 0.3, 0.7], "C": [1, 0.8, 0.6]},
        ["cg03", "cg01", "cg02"],
    )
    gpumeth.export(tmp_path / "t", tmp_path / "t.csv")
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.csv"), expected, check_names=False)
    table = gpumeth.samples(tmp_path / "t").loc[["A", "B"]]
    assert table["age"].tolist() == [40, 50] and table["site"].tolist() == ["1", "north"]
    assert gpumeth.verify(tmp_path / "t").empty
    assert xr.open_zarr(tmp_path / "t").sizes == {"probe": 3, "sample": 4}

    conflicting_store = create_beta_store(tmp_path, "conflicting", "id,A\ncg01,0.5\n")
    result = cli("merge", first_store, conflicting_store, "--store", tmp_path / "u")
    assert "same id: A" in result.err
    disjoint_store = create_beta_store(tmp_path, "disjoint", "id,Z\ncg55,0.5\n")
    result = cli("merge", first_store, disjoint_store, "--store", tmp_path / "u")
    assert "share no probe" in result.err
    result = cli("merge", first_store, second_store, "--store", disjoint_store)
    assert "not an earlier merge" in result.err


@pytest.fixture
def overlapping_stores(study, tmp_path):
    stores = [tmp_path / "a", tmp_path / "b"]
    for store, indices in zip(stores, (range(8), range(6, 14)), strict=True):
        files = [study.get_idat_path(index) for index in indices]
        gpumeth.run(files, store=store, manifest=study.manifest, samples=study.sheet, device="cpu")
    return stores


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("kill_point", [None, 30, 150, 230])
def test_merge_of_one_platform_matches_single_import(kill_point, study, overlapping_stores):
    if kill_point:
        kill_at_rename(
            kill_point, lambda: gpumeth.merge(overlapping_stores, store=study.store, device="cpu")
        )
    gpumeth.merge(overlapping_stores, store=study.store)
    actual = gpumeth.open(study.store).drop_vars(["import_platform", "import_stamp", "import_file"])
    expected = gpumeth.open(study.normalized_store).drop_vars(["import_stamp", "import_file"])
    xr.testing.assert_equal(actual, expected)
    assert set(gpumeth.merge(overlapping_stores, store=study.store)["status"]) == {"present"}
    assert set(gpumeth.normalize(study.store)["status"]) == {"present"}


@pytest.mark.slow
def test_merge_does_not_mix_normalization_configs(study, overlapping_stores, tmp_path):
    betas = read_layer(study.normalized_store, "beta_raw").iloc[::2, :2].add_prefix("other_")
    beta_only_store = create_beta_store(tmp_path, "other", betas.to_csv())
    gpumeth.merge([overlapping_stores[0], beta_only_store], store=study.store)
    assert set(gpumeth.open(study.store)) == {"beta", "beta_raw", "flags"}
    gpumeth.export(study.store, tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv").shape == (3000, 8)
    assert_same_values(read_layer(study.normalized_store), read_table(tmp_path / "out.csv"))
    assert_same_values(read_layer(study.store, "beta_raw"), betas)
    gpumeth.normalize(overlapping_stores[1], map="published", overwrite=True)
    with pytest.raises(gpumeth.GpumethError, match="different options"):
        gpumeth.merge(overlapping_stores, store=tmp_path / "mixed")
