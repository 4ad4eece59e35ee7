"""Import on a GPU: partitions of several shards, decoded by all cores."""

import threading

import gpumeth
from gpumeth.engine.executor import Engine
from gpumeth.ingest.importer import Importer
from gpumeth.io.idat.pairs import IdatPair
from gpumeth.methods.normalization import driver
from support import assert_same_values, read_layer


def run_on_gpu(study, **options):
    options |= {"manifest": study.manifest, "shard_samples": 8, "device": "gpu", "qc": False}
    return gpumeth.run(study.idats, store=study.store, **options)


def test_gpu_import_meets_synchronization_limit(study, fake_cupy, monkeypatch):
    counts, partition_sizes, pass_counts = fake_cupy.operation_counts, [], []
    normalize_partition, run_tasks = driver.normalize_partition, Engine.run_tasks

    def normalize_without_counting(*arguments):
        previous_count = counts["synchronizations"]
        results = normalize_partition(*arguments)
        counts["synchronizations"] = previous_count
        return results

    def count_synchronizations(engine, label, task_function, partitions, **options):
        counts["synchronizations"] = -1  # one precedes the pass, whatever its partitions
        run_tasks(engine, label, task_function, partitions, **options)
        if isinstance(task_function, Importer):
            partition_sizes.extend(map(len, partitions))
            pass_counts.append(counts["synchronizations"])

    monkeypatch.setattr(driver, "normalize_partition", normalize_without_counting)
    monkeypatch.setattr(Engine, "run_tasks", count_synchronizations)
    assert (run_on_gpu(study, workers=1)["status"] == "ok").all()
    assert partition_sizes == [14]
    assert 0 < sum(pass_counts) <= 4


def test_gpu_import_of_several_shards_isolates_invalid_array(study, fake_cupy):
    study.get_idat_path(9).write_bytes(study.get_idat_path(9).read_bytes()[:5000])
    statuses = run_on_gpu(study, workers=1)["status"]
    assert list(statuses.index[statuses != "ok"]) == [study.ids[9]]
    for layer in ("meth", "oob_unmeth", "control_red", "beta_raw", "beta"):
        expected = read_layer(study.normalized_store, layer).drop(columns=study.ids[9])
        assert_same_values(read_layer(study.store, layer), expected)
    assert gpumeth.verify(study.store).empty


def test_gpu_import_decodes_one_partition_in_several_threads(study, fake_cupy, monkeypatch):
    barrier, read_sample = threading.Barrier(2, timeout=30), IdatPair.read_sample

    def read_concurrently(source, *arguments):
        if source.sample_id in study.ids[:2]:
            barrier.wait()
        return read_sample(source, *arguments)

    monkeypatch.setattr(IdatPair, "read_sample", read_concurrently)
    assert (run_on_gpu(study, workers=2)["status"] == "ok").all()
