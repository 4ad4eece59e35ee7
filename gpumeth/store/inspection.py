"""`info` and `verify`: a store's contents and integrity."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.store.erasure import RemovedValueFinder
from gpumeth.store.qc_status import match_qc_status
from gpumeth.store.reader import Store
from gpumeth.store.schema import (
    COUNT_COLUMNS,
    FAILED,
    IMPORTED_LAYERS,
    PADDING_PREFIX,
    PENDING,
    REMOVED,
)
from gpumeth.store.shards import CorruptFileError, check_shard, group_by_block
from gpumeth.store.unlabelled_shards import UnlabelledShardChecker
from gpumeth.store.vectors import read_vector


def describe_store(store: Store) -> dict[str, Any]:
    metadata, table = store.metadata, store.get_sample_table()
    is_padding = table.index.str.startswith(PADDING_PREFIX) & (table["import_status"] == REMOVED)
    table = table[~is_padding]
    failures = [
        {"sample_id": sample, "step": step, "reason": reason}
        for step in ("import", *store.layer_names)
        if step not in IMPORTED_LAYERS
        for sample, reason in table.loc[table[f"{step}_status"] == FAILED, f"{step}_reason"].items()
    ]
    return {
        "path": str(store.path),
        "format": metadata.format,
        "commit": metadata.commit,
        "platform": metadata.platform,
        "genome": metadata.genome,
        "manifest": metadata.manifest,
        "probes": store.n_probes,
        "samples": len(table),
        "status": table["import_status"].value_counts().to_dict(),
        "excluded": int(table["excluded"].sum()),
        "failed_qc": int(match_qc_status(table, FAILED).sum()),
        "values": {name: int(table[name].sum()) for name in COUNT_COLUMNS if name in table},
        "layers": {
            name: {"samples": int(store.get_coverage(name).sum()), **layer.provenance}
            for name, layer in metadata.layers.items()
            if name in store.layer_names
        },
        "columns": list(table.columns),
        "failures": failures,
        "history": metadata.history,
    }


def _find_incomplete_steps(store: Store) -> list[tuple[str, str]]:
    table, problems = store.samples, []
    if pending_count := int((table["import_status"] == PENDING).sum()):
        count = format_count(pending_count, "sample")
        problems.append(("samples", f"Not imported yet: {count}. Rerun the interrupted import."))
    for name in store.layer_names:
        try:
            store.get_valid_layer(name)
        except GpumethError as error:
            problems.append((name, str(error)))
            continue
        if name in IMPORTED_LAYERS:
            continue
        if missing_count := (table[f"{name}_status"] == PENDING).sum():
            count = format_count(missing_count, "sample")
            command = store.format_rebuild_command(name, missing_only=True)
            problems.append((name, f"Not computed yet: {count}. Run `{command}`."))
    if stale_count := int(match_qc_status(table, PENDING).sum()):
        count = format_count(stale_count, "sample")
        problems.append(("qc", f"Stale for {count}. Run `gpumeth qc`."))
    if store.metadata.columns_to_erase:
        problems.append(("samples", "A removal was interrupted. Run that command again."))
    return problems


class _Shard(NamedTuple):
    layer: str
    shard_index: int
    columns: np.ndarray  # the covered samples


def _list_shards(store: Store) -> list[list[_Shard]]:
    """Return a task for each shard with a covered or a removed sample."""
    is_removed, tasks = (store.samples["import_status"] == REMOVED).to_numpy(), []
    for name in store.layer_names:
        is_covered = store.get_coverage(name)
        columns = np.flatnonzero(is_covered | is_removed)
        shard_width = store.metadata.layers[name].shard_width
        for shard_index, indices in group_by_block(columns, shard_width):
            shard_columns = columns[indices]
            tasks.append([_Shard(name, shard_index, shard_columns[is_covered[shard_columns]])])
    return tasks


def verify_store(store: Store, engine: Engine) -> pd.DataFrame:
    """Read every committed byte, and return one row for each problem."""
    problems = _find_incomplete_steps(store)
    for vector in store.metadata.vectors:
        try:
            read_vector(store.path, vector)
        except CorruptFileError as error:
            problems.append((vector.name, f"{error.path} {error.reason}."))

    finder, unlabelled_checker = RemovedValueFinder(store), UnlabelledShardChecker(store)
    by_hash: dict[str, list[_Shard]] = defaultdict(list)

    def verify_shard(shards: list[_Shard]) -> tuple[_Shard, str | None, str | None]:
        """Return the shard, its error message, and its hash if it has no labels."""
        name, shard_index, columns = shard = shards[0]
        layer, content_hash = store.metadata.layers[name], None
        try:
            if len(columns):
                check_shard(store.path / layer.get_shard_key(shard_index), layer)
                content_hash = unlabelled_checker.check_shard(name, shard_index, columns)
        except CorruptFileError as error:
            return shard, error.reason, None
        if not store.metadata.columns_to_erase and finder.find_in_shard(layer, shard_index)[1]:
            return shard, "has values of a removed sample; repeat `gpumeth samples --remove`", None
        return shard, None, content_hash

    def add_problem(shard: _Shard, reason: str) -> None:
        path = store.path / store.metadata.layers[shard.layer].get_shard_key(shard.shard_index)
        ids = format_list(store.samples.index[shard.columns]) or "no other sample"
        hint = "" if "--remove" in reason else f" {store.format_repair_hint(shard.layer)}"
        problems.append((shard.layer, f"{path} {reason}. It holds: {ids}.{hint}"))

    def on_result(result: tuple[_Shard, str | None, str | None]) -> None:
        shard, reason, content_hash = result
        if reason:
            add_problem(shard, reason)
        elif content_hash:
            by_hash[content_hash].append(shard)

    engine.run_tasks(
        "Checking files",
        verify_shard,
        _list_shards(store),
        partition_bytes=2**20,
        on_result=on_result,
    )
    for shards in by_hash.values():
        first, *others = (shard.columns for shard in shards)
        if not all(unlabelled_checker.are_duplicates(first, other) for other in others):
            for shard in shards:
                add_problem(shard, "equals a shard of other samples, so one of them is misplaced")
    return pd.DataFrame(sorted(problems), columns=["part", "problem"])
