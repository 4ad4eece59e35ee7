"""The compiled decoder of text vectors, against Zarr's codec."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import VLenUTF8

import gpumeth
from gpumeth.store import vectors
from gpumeth.store.reader import Store
from gpumeth_kernels.vlen_strings import split_strings


@given(st.lists(st.text(max_size=300), max_size=20))
def test_split_strings_inverts_codec_and_rejects_other_lengths(strings):
    encoded = np.frombuffer(VLenUTF8().encode(np.array(strings, object)), np.uint8)
    offsets, content = split_strings(encoded, len(strings))
    assert [part.tobytes().decode() for part in np.split(content, offsets)[1:-1]] == strings
    assert split_strings(encoded, len(strings) + 1) is None
    assert split_strings(encoded[:-1], len(strings)) is None


def test_compiled_decoder_gives_same_tables(tmp_path, monkeypatch):
    gpumeth.simulate(samples=2, probes=1500, store=tmp_path / "store")
    expected = Store(tmp_path / "store").read_axis("probe")
    monkeypatch.setattr(vectors, "_MIN_COMPILED_LENGTH", 1)
    monkeypatch.delattr(vectors, "VLenUTF8")
    pd.testing.assert_frame_equal(Store(tmp_path / "store").read_axis("probe"), expected)
