"""A store, saved model, reference and sidecars that version 0.4 wrote from simulated arrays.

The archive is never regenerated. Its layers are `beta` (GMQN with `reference.json`), `beta_dasen`,
`beta_combat` (saved as `combat.npz`), `beta_applied` and `beta_factors` (from `factors.csv`).
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpumeth
from gpumeth.methods.batch_correction.saved_model import load_saved_model
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.normalization.reference import load_reference
from gpumeth.methods.quality_control.checks import QcThresholds
from gpumeth.store.qc_status import get_last_qc_options
from gpumeth.store.reader import Store
from gpumeth.store.series_log import SeriesLogEntry
from support import ROOT, read_layer, read_table

DERIVED_LAYERS = ("beta", "beta_dasen", "beta_combat", "beta_applied", "beta_factors")


@pytest.fixture
def release_directory(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stores/release-0.4.tar.xz", tmp_path, filter="data")
    return tmp_path


def test_released_store_verifies_with_same_digests(release_directory):
    path = release_directory / "study.zarr"
    assert gpumeth.verify(path).empty
    xr.testing.assert_equal(gpumeth.open(path), xr.open_zarr(path))
    store = Store(path)
    for name in DERIVED_LAYERS:
        layer = store.get_valid_layer(name)
        assert store.compute_input_hash(layer) == layer.input_hash != ""


def test_released_metadata_round_trips(release_directory):
    expected = json.loads((release_directory / "study.zarr/zarr.json").read_text())
    store = Store(release_directory / "study.zarr")
    actual = json.loads(store.metadata.to_bytes())
    assert actual["attributes"]["gpumeth"] == expected["attributes"]["gpumeth"]
    assert actual["consolidated_metadata"] == expected["consolidated_metadata"]
    qc_options = get_last_qc_options(store)
    assert QcThresholds.from_json(qc_options).to_json() == qc_options
    provenance = store.metadata.layers["beta"].provenance
    assert NormalizationConfig.from_json(provenance).to_json() == {
        "method": "gmqn+bmiq",
        "options": provenance["options"] | {"detection": "poobah"},
    }


def test_column_update_invalidates_layers_and_sidecars(release_directory):
    store = release_directory / "study.zarr"
    options = {"factors": release_directory / "factors.csv"}
    assert "unchecked_tables" not in gpumeth.ewas(store, test="case", **options).attrs
    gpumeth.samples(store, update=gpumeth.samples(store)[["age"]] + 1)
    assert set(gpumeth.verify(store)["part"]) == {"beta_combat", "beta_applied"}
    with pytest.raises(gpumeth.GpumethError, match=r"factors\.csv is stale"):
        gpumeth.ewas(store, test="case", **options)


def test_released_layers_are_up_to_date_on_rerun(release_directory):
    store = release_directory / "study.zarr"
    expected = {name: read_layer(store, name) for name in DERIVED_LAYERS}
    result = gpumeth.normalize(store, reference=release_directory / "reference.json")
    assert set(result["status"]) == {"present"}
    gpumeth.correct(store, batch="slide", keep="case * age", report=False)
    for name, values in expected.items():
        pd.testing.assert_frame_equal(read_layer(store, name), values, check_exact=True)


def test_released_reference_and_model_match_provenance(release_directory):
    layers = Store(release_directory / "study.zarr").metadata.layers
    reference = load_reference(release_directory / "reference.json")
    assert reference == NormalizationConfig.from_json(layers["beta"].provenance).reference
    content = json.loads((release_directory / "reference.json").read_text())
    assert reference.to_json() == {colour: content[colour] for colour in ("green", "red")}
    model = load_saved_model(release_directory / "combat.npz")
    assert model.digest == layers["beta_combat"].provenance["correction"]["model"]
    assert model.options == layers["beta_combat"].provenance["options"]


def test_saved_model_matches_released_format(release_directory):
    path = release_directory / "new.npz"
    options = {"batch": "slide", "keep": "case * age", "out": "again", "save": path}
    gpumeth.correct(release_directory / "study.zarr", **options)
    actual, expected = load_saved_model(path), load_saved_model(release_directory / "combat.npz")
    for name in ("options", "formula", "sex_source"):
        assert getattr(actual, name) == getattr(expected, name)
    np.testing.assert_allclose(actual.arrays["spread"], expected.arrays["spread"], atol=1e-4)
    corrected = (
        read_layer(release_directory / "study.zarr", name) for name in ("again", "beta_combat")
    )
    np.testing.assert_allclose(*corrected, atol=1e-5)


def test_ewas_model_standard_error_matches_release(release_directory):
    options = {"factors": release_directory / "factors.csv", "standard_error": "model"}
    actual = gpumeth.ewas(release_directory / "study.zarr", test="case", **options)
    expected = read_table(release_directory / "hits.csv.gz").loc[actual.index]
    np.testing.assert_allclose(actual["effect"], expected["effect"], atol=1e-5)


def test_series_log_entry_round_trips():
    line = {"series": "GSE1", "scope": "GPL8490", "status": "ok", "platforms": "GPL8490"}
    line |= {"source": "idat", "samples": 4, "imported": 2, "elsewhere": 1, "failed": 1}
    line |= {"matched_by": "accession", "subseries": "GSE2", "arrays": "HM27", "reason": "none"}
    assert SeriesLogEntry.from_json(line).to_json() == line
