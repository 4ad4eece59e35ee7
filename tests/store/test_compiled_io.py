"""The compiled reader and writer, against NumPy indexing and against the Python writer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumeth.store import compiled_io, shards
from gpumeth.store.metadata import Layer, mask_to_ranges
from gpumeth_kernels import chunk_io

WIDTH, SAMPLE_COUNT = 8, 24


def create_layer(dtype, length, is_covered, height=21):
    while -length % height < 8:
        height += 1
    return Layer(
        key="x",
        axis="probe",
        length=length,
        dtype=dtype,
        slot=0,
        shard_width=WIDTH,
        chunk_height=height,
        provenance={},
        covered_ranges=mask_to_ranges(is_covered),
        label=7,
    )


def write_layer(directory, layer, values, is_covered):
    paths = [directory / layer.get_shard_key(shard) for shard in range(len(values) // WIDTH)]
    for path, columns in zip(paths, np.arange(len(values)).reshape(-1, WIDTH), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        columns = columns[is_covered[columns]]
        shards.write_shard(path, layer, columns % WIDTH, values[columns], path, np.zeros(8, bool))
    return paths


@given(st.sampled_from(["float32", "uint8"]), st.integers(1, 150), st.integers(0, 2**32))
def test_compiled_io_round_trip(tmp_path_factory, dtype, length, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("shards")
    is_covered = rng.random(SAMPLE_COUNT) < 0.8
    layer = create_layer(dtype, length, is_covered)
    # Random bits, so that NaN payloads must survive.
    values = np.frombuffer(rng.bytes(SAMPLE_COUNT * length * 4), dtype, SAMPLE_COUNT * length)
    values = values.reshape(SAMPLE_COUNT, length)
    columns = rng.integers(SAMPLE_COUNT, size=rng.integers(1, 30))
    rows = np.append(np.flatnonzero(rng.random(length) < 0.9), rng.integers(length, size=5))
    expected = values[columns][:, rows]
    expected[~is_covered[columns]] = layer.fill_value
    contents = []
    for is_compiled in (True, False):
        actual = np.zeros_like(expected, order="C")
        blocks = np.array_split(actual, rng.integers(1, 5), axis=1)
        with pytest.MonkeyPatch.context() as patch:
            if is_compiled:
                patch.delattr(shards, "_read_in_python")
            else:
                patch.setattr(chunk_io, "IS_SUPPORTED", False)
            contents.append(
                [p.read_bytes() for p in write_layer(directory, layer, values, is_covered)]
            )
            shards.read_layer_values(
                directory, layer, columns, rows, is_covered[columns], blocks, set()
            )
        assert actual.tobytes() == expected.tobytes()
    assert contents[0] == contents[1]


@pytest.fixture
def small_layer(tmp_path):
    is_covered = np.ones(SAMPLE_COUNT, bool)
    layer, values = create_layer("float32", 100, is_covered), np.ones((SAMPLE_COUNT, 100), "f4")
    return layer, values, is_covered, write_layer(tmp_path, layer, values, is_covered)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda paths: paths[1].unlink(), "is missing"),
        (lambda paths: paths[1].write_bytes(paths[1].read_bytes()[:900]), "is truncated"),
        (lambda paths: paths[1].write_bytes(b"x" + paths[1].read_bytes()[1:]), "checksum"),
        (lambda paths: paths[1].write_bytes(paths[2].read_bytes()), "another position"),
    ],
)
def test_compiled_read_failure_names_cause(corrupt, expected_message, small_layer, tmp_path):
    layer, values, is_covered, paths = small_layer
    corrupt(paths)
    assert compiled_io.can_use_compiled_io(tmp_path, layer, [values])
    columns = np.arange(SAMPLE_COUNT)
    with pytest.raises(shards.CorruptFileError, match=expected_message) as raised:
        shards.read_layer_values(tmp_path, layer, columns, None, is_covered, [values], set())
    assert raised.value.path == paths[1]


def test_interrupted_compiled_write_restarts(small_layer, tmp_path, monkeypatch):
    layer, values, is_covered, paths = small_layer
    expected, write_chunks = paths[0].read_bytes(), chunk_io.write_chunks

    def write_one_chunk(descriptor, _, *arguments):
        return not write_chunks(descriptor, 1, *arguments)

    monkeypatch.setattr(chunk_io, "write_chunks", write_one_chunk)
    assert write_layer(tmp_path, layer, values, is_covered)[0].read_bytes() == expected


def test_whole_rows_are_read_directly_and_verified(tmp_path):
    rng, is_covered = np.random.default_rng(0), np.ones(SAMPLE_COUNT, bool)
    layer = create_layer("float32", 3500, is_covered, height=1024)
    values = rng.random((SAMPLE_COUNT, layer.length), np.float32)
    paths = write_layer(tmp_path, layer, values, is_covered)
    # Omitted and repeated samples; and chunks that are whole, split in two blocks, and partial.
    columns, rows = np.array([9, 3, 9, 23, 0, 3]), np.append(np.arange(3500), 7)
    actual = np.zeros((len(columns), len(rows)), np.float32)
    blocks, chunk = np.split(actual, [1500], axis=1), shards.ChunkBuffer(layer).buffer
    arguments = tmp_path, layer, columns, np.arange(len(columns)), rows, blocks, chunk
    assert compiled_io.read_values(*arguments)
    np.testing.assert_array_equal(actual, values[columns][:, rows])
    original = paths[0].read_bytes()
    for sample in (3, 4):  # one that is read, and one that is not
        corrupt = bytearray(original)
        corrupt[2 * len(chunk) + sample * 4096] ^= 1
        paths[0].write_bytes(corrupt)
        assert not compiled_io.read_values(*arguments)
