"""A derived layer with a missing or corrupt shard is rebuilt from its inputs."""

import pytest

import gpumeth
from gpumeth.store import repair
from gpumeth.store.metadata import read_metadata
from support import assert_same_values, read_layer


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:1000])


def delete_file(path):
    path.unlink()


def get_shard_path(store, name, shard=0):
    return store / read_metadata(store).layers[name].get_shard_key(shard)


@pytest.fixture
def store(study):
    """Two shards, of 8 and 6 samples."""
    options = {"manifest": study.manifest, "samples": study.sheet, "shard_samples": 8}
    gpumeth.run(study.idats, store=study.store, qc=False, **options)
    return study.store


@pytest.mark.slow
@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_byte, delete_file])
def test_normalize_rebuilds_only_the_corrupt_shard(corrupt_file, store, cli):
    expected = read_layer(store)
    corrupt_file(get_shard_path(store, "beta"))
    assert "8 samples done, 6 already there" in cli("normalize", store).out
    assert_same_values(read_layer(store), expected)
    assert gpumeth.verify(store).empty


@pytest.mark.slow
def test_run_rebuilds_with_the_saved_target(store, study, cli):
    gpumeth.normalize(store, method="dasen", overwrite=True)
    expected = read_layer(store)
    gpumeth.samples(store, exclude=study.ids[0])  # which a new target would omit
    truncate_file(get_shard_path(store, "beta", 1))
    assert "6 samples done" in cli(*study.run_arguments).out
    assert_same_values(read_layer(store), expected)


def test_large_layer_checksum_error_requires_repair_flag(store, cli, monkeypatch):
    monkeypatch.setattr(repair, "MAX_VERIFIED_BYTES", 0)
    expected = read_layer(store)
    flip_byte(get_shard_path(store, "beta"))
    truncate_file(get_shard_path(store, "beta", 1))
    assert "6 samples done" in cli("normalize", store).out
    assert "8 samples done" in cli("normalize", store, "--repair").out
    assert_same_values(read_layer(store), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["combat", "harman", "quantile"])
def test_correct_rebuilds_a_corrupt_shard(method, store, cli):
    options = () if method == "quantile" else ("--batch", "sex", "--keep", "case")
    assert cli("correct", store, "--method", method, "--out", "fixed", *options).code == 0
    expected = read_layer(store, "fixed")
    truncate_file(get_shard_path(store, "fixed", 1))
    assert cli("correct", store, "--out", "fixed", "--repair").code == 0
    assert_same_values(read_layer(store, "fixed"), expected)
    assert gpumeth.verify(store).empty


@pytest.mark.slow
@pytest.mark.parametrize("with_apply", [False, True])
def test_correct_rebuilds_fitted_and_applied_samples(with_apply, store, study, tmp_path):
    model_path = tmp_path / "m.npz"
    where = f"sample_id not in {study.ids[-4:]}"
    gpumeth.correct(store, batch="sex", keep="case", where=where, save=model_path)
    gpumeth.correct(store, apply=model_path, where="age > 0")
    expected = read_layer(store, "beta_combat")
    assert expected.notna().any().all()
    delete_file(get_shard_path(store, "beta_combat", 1))
    gpumeth.correct(store, apply=model_path if with_apply else None)
    assert_same_values(read_layer(store, "beta_combat"), expected)
    assert gpumeth.verify(store).empty


@pytest.mark.slow
def test_correct_does_not_mix_shards_of_two_fits(store, study, cli):
    gpumeth.correct(store, batch="sex", keep="case")
    gpumeth.samples(store, remove=study.ids[0])
    truncate_file(get_shard_path(store, "beta_combat", 1))
    result = cli("correct", store)
    assert result.code == 2 and "--overwrite` rebuilds the entire layer" in result.err
    assert cli("correct", store, "--overwrite").code == 0 and gpumeth.verify(store).empty


@pytest.mark.slow
def test_pipeline_rebuilds_both_layers(store, tmp_path):
    path = tmp_path / "p.toml"
    path.write_text('store = "study.zarr"\n[normalize]\n[correct]\nbatch = "sex"\nkeep = "case"\n')
    gpumeth.run_pipeline(path)
    expected = read_layer(store, "beta_combat")
    for name in ("beta", "beta_combat"):
        flip_byte(get_shard_path(store, name))
    assert (gpumeth.run_pipeline(path)["status"] == "done").all()
    assert_same_values(read_layer(store, "beta_combat"), expected)
