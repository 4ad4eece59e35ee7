"""`verify` names a command that repairs a derived layer."""

import shlex

import pytest

import gpumeth
from gpumeth.store.metadata import read_metadata


@pytest.mark.slow
@pytest.mark.parametrize("name", ["beta", "beta_combat"])
def test_verify_hint_command_repairs_layer(name, study, cli):
    store = study.normalized_store
    gpumeth.correct(store, batch="sex", keep="case")
    (store / read_metadata(store).layers[name].get_shard_key(0)).unlink()
    (error_message,) = gpumeth.verify(store)["problem"]
    assert cli(*shlex.split(error_message.split("`")[1])[1:]).code == 0
    assert gpumeth.verify(store).empty
