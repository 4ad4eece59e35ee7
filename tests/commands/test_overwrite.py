"""Layers, saved models and references are replaced only with `--overwrite`."""

import shlex
import shutil

import pytest

import gpumeth
from fake_geo import FakeGeoSite, SimulatedArrays
from gpumeth import GpumethError
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.normalization.reference import BUILT_IN_REFERENCE
from support import assert_same_values, read_layer, read_table, snapshot_files

PIPELINE = """store = "study.zarr"
[import]
inputs = ["idat"]
samples = "idat/samples.csv"
manifest = "idat/manifest.csv"
[normalize]
"""
CORRECTION = '[correct]\nbatch = "sex"\nkeep = "case"\n'


def get_provenance(store, name="beta"):
    return gpumeth.info(store)["layers"][name]


def get_normalization_config(store):
    return NormalizationConfig.from_json(get_provenance(store))


def run_quoted_command(cli, message):
    return cli(*shlex.split(message.split("`")[1])[1:])


@pytest.fixture
def write_pipeline(study, tmp_path):
    def write_file(text):
        (tmp_path / "p.toml").write_text(text)
        return tmp_path / "p.toml"

    return write_file


@pytest.fixture
def add_last_array(study, tmp_path):
    """Withhold the last array, and return a function that restores it."""
    paths = [study.get_idat_path(13, colour) for colour in ("Grn", "Red")]
    for path in paths:
        shutil.move(path, tmp_path / path.name)
    return lambda: [shutil.move(tmp_path / path.name, path) for path in paths]


def test_normalize_no_mask_requires_overwrite_and_keeps_method(study, cli):
    store = study.normalized_store
    gpumeth.normalize(store, method="noob", overwrite=True)
    before = gpumeth.info(store)
    result = cli("normalize", store, "--no-mask")
    assert result.code == 2 and "made with --mask" in result.err and "--overwrite" in result.err
    assert gpumeth.info(store) == before
    assert cli("normalize", store, "--no-mask", "--overwrite").code == 0
    assert get_normalization_config(store) == NormalizationConfig("noob", mask=False)
    assert "0 samples done" in cli("normalize", store, "--method", "noob", "--overwrite").out


@pytest.mark.slow
def test_run_with_different_method_requires_overwrite(study, cli, add_last_array):
    assert cli(*study.run_arguments).code == 0
    before, values = snapshot_files(study.store), read_layer(study.store)
    add_last_array()
    result = cli(*study.run_arguments, "--method", "noob")
    assert result.code == 2 and "--method gmqn+bmiq" in result.err
    assert snapshot_files(study.store) == before
    assert "1 sample done" in cli(*study.run_arguments).out
    assert_same_values(read_layer(study.store), values)
    assert cli(*study.run_arguments, "--method", "noob", "--overwrite").code == 0
    assert get_normalization_config(study.store) == NormalizationConfig("noob")


@pytest.mark.slow
def test_geo_rerun_repairs_and_overwrites_layer(cli, tmp_path, empty_cache):
    arrays, repository = SimulatedArrays(tmp_path / "arrays", 2), FakeGeoSite(tmp_path / "geo")
    store = tmp_path / "s"
    samples = repository.create_samples(arrays, 2, scans=arrays.ids)
    repository.add_series("GSE1", samples, idats=samples)
    sources = ("--mirror", repository.root, "--manifest", arrays.manifest)
    command = ("geo", "GSE1", "--store", store, *sources)
    assert cli(*command).code == 0
    expected = read_layer(store)
    (store / "beta/c/0/0").unlink()
    assert cli(*command).code == 0
    result = cli(*command, "--method", "noob")
    assert result.code == 2 and "--overwrite" in result.err
    assert_same_values(read_layer(store), expected)
    assert cli(*command, "--method", "noob", "--overwrite").code == 0
    assert get_normalization_config(store) == NormalizationConfig("noob")


def test_reference_is_inherited_and_can_be_reset(study, cli):
    store = study.normalized_store
    reference = gpumeth.fit_reference(store)
    gpumeth.normalize(store, reference=reference, overwrite=True)
    gpumeth.normalize(store, method="gmqn", overwrite=True)
    assert get_normalization_config(store) == NormalizationConfig("gmqn", reference=reference)
    assert cli("normalize", store, "--reference", "built-in").code == 2
    assert cli("normalize", store, "--reference", "built-in", "--overwrite").code == 0
    assert get_normalization_config(store) == NormalizationConfig(
        "gmqn", reference=BUILT_IN_REFERENCE
    )


def test_reference_fit_requires_overwrite_if_different(study, cli, tmp_path):
    path = tmp_path / "reference.json"
    command = ("reference", "fit", study.normalized_store, "--out", path)
    assert cli(*command).code == 0 == cli(*command).code
    before = path.read_bytes()
    result = cli(*command, "--where", "case == 0")
    assert result.code == 2 and "--overwrite" in result.err and path.read_bytes() == before
    assert cli(*command, "--where", "case == 0", "--overwrite").code == 0
    assert path.read_bytes() != before


def test_correct_rerun_returns_report_without_writes(cohort_store, tmp_path):
    options = {"batch": "slide", "keep": "case", "save": tmp_path / "m.npz"}
    expected = gpumeth.correct(cohort_store, **options)
    before = snapshot_files(tmp_path)
    assert gpumeth.correct(cohort_store, **options).equals(expected)
    assert gpumeth.correct(cohort_store, report=False, overwrite=True).empty
    assert snapshot_files(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"keep": "age"},
        {"mean_only": True},
        {"where": "age > 40"},
        {"probes": slice(900)},
        {"method": "quantile"},
    ],
    ids=str,
)
def test_correct_with_other_options_requires_overwrite(options, cohort, cohort_store):
    if "probes" in options:
        options = {"probes": list(cohort.betas.index[options["probes"]])}
    gpumeth.correct(cohort_store, batch="slide", keep="case", out="fixed")
    before, values = snapshot_files(cohort_store), read_layer(cohort_store, "fixed")
    with pytest.raises(GpumethError, match="`overwrite=True`"):
        gpumeth.correct(cohort_store, out="fixed", **options)
    assert snapshot_files(cohort_store) == before
    gpumeth.correct(cohort_store, out="fixed", overwrite=True, **options)
    assert not read_layer(cohort_store, "fixed").equals(values)


@pytest.mark.slow
def test_correct_inherits_options_until_reset(cohort, cohort_store, cli, tmp_path):
    (probes_path := tmp_path / "probes.txt").write_text("\n".join(cohort.betas.index[:100]))
    initial_options = ("--batch", "slide", "--keep", "case", "--mean-only", "--where", "age > 30")
    assert cli("correct", cohort_store, *initial_options, "--exclude-probes", probes_path).code == 0
    assert cli("correct", cohort_store, "--keep", "age", "--overwrite").code == 0
    provenance = get_provenance(cohort_store, "beta_combat")
    assert {"batch": "slide", "keep": "age", "mean_only": True}.items() <= (
        provenance["options"].items()
    )
    assert provenance["samples"] == (cohort.samples["age"] > 30).sum() < 60
    assert read_layer(cohort_store, "beta_combat")[:100].isna().all(axis=None)
    reset_options = ("--no-mean-only", "--where", "none", "--exclude-probes", "none")
    assert cli("correct", cohort_store, *reset_options, "--overwrite").code == 0
    gpumeth.correct(cohort_store, batch="slide", keep="age", out="expected")
    assert_same_values(
        read_layer(cohort_store, "beta_combat"), read_layer(cohort_store, "expected")
    )


@pytest.mark.slow
def test_correct_requires_overwrite_for_existing_model(cohort, cohort_store, tmp_path):
    path = tmp_path / "m.npz"
    gpumeth.correct(cohort_store, batch="slide", keep="case", save=path)
    before, options = snapshot_files(tmp_path), {"batch": "slide", "keep": "age", "save": path}
    with pytest.raises(GpumethError, match=r"m\.npz exists"):
        gpumeth.correct(cohort_store, out="other", **options)
    with pytest.raises(GpumethError, match=r"m\.npz exists"):
        gpumeth.correct(cohort.betas, samples=cohort.samples, **options)
    assert snapshot_files(tmp_path) == before
    gpumeth.correct(cohort_store, out="other", overwrite=True, **options)
    assert path.read_bytes() != before[path]


@pytest.mark.slow
def test_correct_hint_for_new_array_preserves_values(study, cli, add_last_array, tmp_path):
    run_command = (*study.run_arguments, "--samples", study.sheet)
    command = ("correct", study.store, "--batch", "sex", "--keep", "case")
    assert cli(*run_command).code == 0 == cli(*command).code
    before = read_layer(study.store, "beta_combat")
    add_last_array()
    cli(*run_command)
    assert "is missing 1 selected sample" in cli(*command).err
    result = cli(*command, "--save", tmp_path / "m.npz")
    assert result.code == 2 and "14 samples" in run_quoted_command(cli, result.err).out
    assert_same_values(read_layer(study.store, "beta_combat"), before)


@pytest.mark.slow
def test_pipeline_applies_saved_model_to_new_array(write_pipeline, study, add_last_array, tmp_path):
    text = f'{PIPELINE}{CORRECTION}save = "m.npz"\n'
    gpumeth.run_pipeline(path := write_pipeline(text))
    before, model_bytes = read_layer(study.store, "beta_combat"), (tmp_path / "m.npz").read_bytes()
    add_last_array()
    assert gpumeth.run_pipeline(path).loc["correct", "status"] == "done"
    after = read_layer(study.store, "beta_combat")
    assert_same_values(after, before)
    assert after[study.ids[13]].notna().mean() > 0.9 and gpumeth.verify(study.store).empty
    assert (gpumeth.run_pipeline(path)["status"] == "unchanged").all()
    assert (tmp_path / "m.npz").read_bytes() == model_bytes
    gpumeth.run_pipeline(write_pipeline(text.replace('keep = "case"', 'keep = "none"')))
    assert (tmp_path / "m.npz").read_bytes() != model_bytes


@pytest.mark.slow
def test_pipeline_without_model_rejects_new_array(write_pipeline, study, add_last_array, cli):
    gpumeth.run_pipeline(path := write_pipeline(PIPELINE + CORRECTION))
    before = snapshot_files(study.store / "beta_combat" / "c")
    add_last_array()
    result = cli("run", path)
    assert result.code == 2 and "overwrite = true" in result.err and "save =" in result.err
    assert before and snapshot_files(study.store / "beta_combat" / "c") == before
    assert cli("run", write_pipeline(f"{PIPELINE}{CORRECTION}overwrite = true\n")).code == 0
    assert get_provenance(study.store, "beta_combat")["samples"] == 14


@pytest.mark.slow
@pytest.mark.parametrize("command", [("run",), ("jobs", "plan")], ids=" ".join)
def test_pipeline_requires_overwrite_for_different_layer(command, write_pipeline, study, cli):
    path = write_pipeline('store = "clean.zarr"\n[normalize]\nmethod = "noob"\n')
    for _ in range(2):
        result = cli(*command, path)
        assert result.code == 2 and "`overwrite=true`" in result.err
    assert get_normalization_config(study.normalized_store) == NormalizationConfig()
    assert cli(*command, path, "--overwrite").code == 0 == cli("run", path).code
    assert get_normalization_config(study.normalized_store) == NormalizationConfig("noob")


@pytest.mark.slow
def test_pipeline_restores_defaults_of_deleted_options(write_pipeline, study, tmp_path):
    gpumeth.fit_reference(study.normalized_store, out=tmp_path / "r.json")
    options = 'reference = "r.json"\nmask = false\nmap = "monotone"\ndetection = "poobah"\n'
    gpumeth.run_pipeline(write_pipeline(f'{PIPELINE}{options}{CORRECTION}where = "age > 25"\n'))
    gpumeth.run_pipeline(write_pipeline(PIPELINE + CORRECTION))
    assert get_normalization_config(study.store) == NormalizationConfig()
    provenance = get_provenance(study.store, "beta_combat")
    assert provenance["samples"] == len(read_table(study.sheet))
    assert "--where" not in provenance["command"]
