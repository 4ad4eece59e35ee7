"""Each fast path returns the same result as the library function that it replaces."""

import gzip
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import gpumeth
from gpumeth.io import delimited
from gpumeth.io.matrix import spill_buffer
from gpumeth.io.matrix import text as table_text
from gpumeth.io.sample_sheet.reader import read_sample_sheet
from gpumeth.io.tables.writer import resolve_table_file
from gpumeth.methods.clustering.hdbscan import fit_hdbscan_on_cpu
from gpumeth.methods.normalization.distribution import Distributions
from gpumeth.utils.identifiers import find_duplicates
from gpumeth_kernels.arrays import to_host
from gpumeth_kernels.order_statistics import find_nth_smallest
from gpumeth_kernels.sorting import argsort_stable, sort_rows
from support import assert_same_values, read_layer

EDGE_CASES = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4028235e38, 1, 1, 1]


def make_edge_case_values(shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=shape) * 10.0 ** rng.integers(-9, 12, shape)).astype(dtype)
    values[..., ::3] = rng.choice(EDGE_CASES, values[..., ::3].shape)
    return values


def test_sort_kernels_match_numpy(monkeypatch):
    monkeypatch.setattr("gpumeth_kernels.sorting._HAS_AVX2", False)
    for rows in (
        make_edge_case_values((3, 3000)),
        make_edge_case_values((3, 3000)).view(np.uint32),
    ):
        expected = np.sort(rows, axis=1)
        sort_rows(rows)
        np.testing.assert_array_equal(rows, expected)
    for values in (
        make_edge_case_values(5000, float),
        make_edge_case_values(5000),
        1 + np.arange(5000)[::-1] // 2 * 2.0**-52,
    ):
        np.testing.assert_array_equal(argsort_stable(values), np.argsort(values, kind="stable"))


@pytest.mark.parametrize("value_count", [40, 5000, 200_000])  # the last overflows the table
def test_distributions_match_numpy_unique(value_count, xp):
    rows = make_edge_case_values((2, value_count))
    rows[0] = rows[0].clip(-np.inf, 9).round()
    signals, columns = xp.asarray(rows), np.arange(value_count, dtype=np.int32)
    subsets = ((signals, xp.asarray(columns[start::2].copy())) for start in (0, 1))
    distributions = Distributions.from_signals(*subsets)
    for row, values in enumerate(rows):
        expected = np.unique(values[np.isfinite(values)], return_counts=True)
        actual = distributions[row]
        np.testing.assert_array_equal([actual.values, actual.counts], expected)


@pytest.mark.parametrize("guess", [0, 1e-3, 1e200])
def test_order_statistics_match_numpy_sort(guess, xp):
    values = np.abs(
        np.nan_to_num(make_edge_case_values((200, 200), float), posinf=np.inf, neginf=0)
    )
    ranks, guesses = np.arange(200).clip(max=198), np.full(200, float(guess))
    actual = to_host(find_nth_smallest(*map(xp.asarray, (values, ranks, guesses))))
    expected = np.take_along_axis(np.sort(values), np.column_stack([ranks, ranks + 1]), 1)
    np.testing.assert_array_equal(actual.T, expected)


@pytest.mark.parametrize("pattern", ["cg{:08}", "{}", "cg00000001_TC{}", "é{}"])
def test_find_duplicates_matches_pandas(pattern):
    numbers = np.random.default_rng(0).integers(300_000, size=5000)
    ids = pd.Index(["", *map(pattern.format, numbers), ""], dtype="str")
    for subset in (ids, ids[7:], ids[3000:].append(ids[:3000]), ids.unique()):
        assert list(find_duplicates(subset)) == list(subset[subset.duplicated()].unique())


@pytest.mark.parametrize(
    "number_format", ["{:.0f}.", "{:.3f}", "{:.8f}", "{:.15f}", "{:.16f}", "{!r}"]
)
def test_decimal_parser_matches_python_float(number_format, tmp_path):
    values = np.random.default_rng(0).beta(0.3, 0.3, (2000, 3)).tolist()
    text = pd.DataFrame([map(number_format.format, row) for row in values], columns=list("abc"))
    text = text.rename(index="cg{:08}".format)
    text.to_csv(tmp_path / "betas.csv")
    gpumeth.import_arrays(tmp_path / "betas.csv", store=tmp_path / "s")
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), text.map(float))


def test_float_formatter_matches_arrow(tmp_path):
    rng = np.random.default_rng(0)
    random_floats = rng.integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    round_values = [2.0 ** np.arange(-149, 128), 10.0 ** np.arange(-45, 39), np.arange(70_000) / 10]
    parts = [
        np.where(np.isnan(random_floats), 0, random_floats),
        EDGE_CASES,
        rng.random(20_000) ** 4,
        *round_values,
    ]
    values = np.concatenate(parts, dtype=np.float32)
    ids = pa.table({"id": np.resize(["a", 'b,"\n"', "=c"], len(values))})
    table = ids.append_column("x", pa.array(values, from_pandas=True))
    writer = resolve_table_file(tmp_path / "a.csv")
    actual, expected = (
        np.array([line.rpartition(b",") for line in bytes(content).split(b"\n")])
        for content in (
            writer.encode_matrix(table.schema, ids, values[None]),
            writer.encode_table(table),
        )
    )
    assert (actual[:, 0] == expected[:, 0]).all()
    is_different = actual[:, 2] != expected[:, 2]
    # Arrow also accepts a decimal exactly halfway to the next float, as large integers can be.
    assert is_different.mean() < 0.01
    assert (np.abs(actual[is_different, 2].astype(float)) > 2**24).all()
    np.testing.assert_array_equal(
        *(x[is_different, 2].astype(np.float32) for x in (actual, expected))
    )


@pytest.mark.parametrize("min_cluster_size", [2, 5, 30])
def test_hdbscan_matches_scikit_learn(min_cluster_size):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(700, 6)) + 6 * rng.normal(size=(4, 6))[np.arange(700) % 4]
    points[:40], points[40:44] = 25 * rng.normal(size=(40, 6)), points[50]
    expected = HDBSCAN(min_cluster_size, copy=True).fit_predict(points)
    actual = fit_hdbscan_on_cpu(points, min_cluster_size)
    assert adjusted_rand_score(actual, expected) == 1 and ((actual < 0) == (expected < 0)).all()


def test_select_top_matches_full_ranking_with_ties():
    betas = pd.DataFrame(np.random.default_rng(0).random((3000, 4)).round(1))
    betas[:2900:2] = np.nan
    full_ranking = gpumeth.select(betas, by="sd-b").dropna()
    for top in (1, 77, 2000):
        pd.testing.assert_frame_equal(gpumeth.select(betas, by="sd-b", top=top), full_ranking[:top])


@pytest.mark.parametrize(
    "line",
    [
        *(b"x,1,a", b" x , NA ,\xc2\xa0a", b'"x","1","a,""b"""', b"", b",,", b'x,1,a"b', b"x,1"),
        *(b'x, "1",a', b'x,1,"a\nb"', b"x,1,'=a", b"# note,,", b"[Controls],,", b"x,1,a,b"),
        *(b"x,1,\xff", b"x,1,\x00", b"\xef\xbb\xbfx,1,a", b'x,"1,000",a', b"cg7,7,g"),
    ],
)
@pytest.mark.parametrize(("line_ending", "compress"), [(b"\n", bytes), (b"\r\n", gzip.compress)])
def test_long_table_parser_matches_line_parser(line, line_ending, compress, tmp_path, monkeypatch):
    rows = [b"cg%d,%d,g" % (index, index) for index in range(40)]
    lines = [b"A title", b"", b"id,position,gene", *rows[:30], line, *rows[30:]]
    (path := tmp_path / "table.csv").write_bytes(compress(line_ending.join(lines)))

    def read_table_or_error():
        try:
            return read_sample_sheet(path).table.to_dict("split")
        except gpumeth.GpumethError as error:
            return str(error)

    expected = read_table_or_error()
    monkeypatch.setattr(delimited, "_HEAD_LINE_COUNT", 20)
    assert read_table_or_error() == expected
    assert line != b"x,1,a" or len(delimited.read_long_table(path).tail) == 24


def test_wide_table_imports_in_column_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(table_text, "_ROWS_PER_BLOCK", 7)
    monkeypatch.setattr(table_text, "_MIN_BLOCK_BYTES", 1)
    monkeypatch.setattr(spill_buffer, "_VALUES_PER_COLUMN_BLOCK", 150)
    betas = pd.DataFrame(np.random.default_rng(0).random((50, 40), np.float32))
    betas = betas.rename(index="cg{:08}".format, columns="s{}".format)
    betas.to_csv(tmp_path / "wide.csv")
    gpumeth.import_arrays(tmp_path / "wide.csv", store=tmp_path / "s")
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), betas)


@pytest.mark.parametrize("name", ["long.csv", "long.csv.gz", "long.parquet"])
@pytest.mark.parametrize("row_count", [0, 40_000])
def test_multithreaded_table_write_preserves_rows(tmp_path, name, row_count):
    table = pd.DataFrame({"p": np.random.default_rng(0).random(row_count), "gene": "A"})
    table.loc[20_000:20_001, "gene"] = 'B,"C"'
    resolve_table_file(path := tmp_path / name).write_frame(table, thread_count=3)
    read_file = partial(pd.read_csv, engine="pyarrow") if "csv" in name else pd.read_parquet
    assert read_file(path).to_dict("list") == table.reset_index().to_dict("list")
