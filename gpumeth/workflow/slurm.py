"""The sbatch scripts of a job array, with resource requests estimated from its input size."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpumeth.arguments import as_paths, as_store
from gpumeth.engine.resources import PARTITION_MEMORY_FRACTION, parse_memory
from gpumeth.errors import GpumethError
from gpumeth.ingest.inputs import expand_input_paths
from gpumeth.io.idat.codec import read_address_count
from gpumeth.io.idat.pairs import pair_idat_files
from gpumeth.methods.normalization.transform import estimate_bytes_per_array
from gpumeth.store.metadata import is_store
from gpumeth.store.reader import Store
from gpumeth.utils.filesystem import open_atomic
from gpumeth.workflow.config import Pipeline

_SCRIPT_HEADER = "#!/bin/bash\n# Written by `gpumeth jobs slurm`. The requests are estimates.\n"
_DEFAULT_CORE_COUNT, _SAMPLES_PER_TASK = 4, 2000
_MAX_TASK_COUNT = 1000  # SLURM's default limit on the size of an array
_OVERHEAD_BYTES, _OVERHEAD_BYTES_PER_SAMPLE = 2**30, 2**14
_BYTES_PER_TABLE_VALUE, _TYPICAL_PROBE_COUNT = 3, 866_000
# Core seconds per 10^9 values, from docs/guide/sizing.md.
_SECONDS_PER_BILLION = {"table": 200, "import": 210, "correct": 150, "factors": 400, "": 40}
_SECONDS_PER_ARRAY = 0.01
# Shared file systems are slower than the disk that was measured.
_TIME_SAFETY_FACTOR, _MIN_MINUTES = 4, 15


@dataclass(frozen=True)
class _InputSize:
    sample_count: int
    probe_count: int
    table_value_count: int


def _estimate_input_size(pipeline: Pipeline) -> _InputSize:
    path, import_stage = as_store(pipeline.store), pipeline.get_stage("import")
    store = Store(path) if is_store(path) else None
    inputs = import_stage.input_paths if import_stage else {}
    idat_paths, table_paths = expand_input_paths(as_paths(inputs.get("inputs")))
    table_paths += as_paths([*inputs.get("meth", []), *inputs.get("unmeth", [])])
    sample_ids = {pair.sample_id for pair in pair_idat_files(idat_paths)}
    sample_ids |= set(store.samples.index if store else ())
    probe_count = store.n_probes if store else 0
    for file in idat_paths if not probe_count else ():
        try:
            probe_count = read_address_count(file)
            break
        except GpumethError:  # the plan job reports the invalid file
            continue
    value_count = sum(table.stat().st_size for table in table_paths) // _BYTES_PER_TABLE_VALUE
    probe_count = probe_count or _TYPICAL_PROBE_COUNT
    return _InputSize(len(sample_ids) + value_count // probe_count, probe_count, value_count)


def _estimate_minutes(core_seconds: float, core_count: int) -> int:
    return _MIN_MINUTES + math.ceil(_TIME_SAFETY_FACTOR * core_seconds / core_count / 60)


def _format_script(
    directives: dict[str, object], extra_directives: Sequence[str], command: str
) -> str:
    lines = [f"--{name}={value}" for name, value in directives.items()]
    lines += ["--requeue", *extra_directives]
    return _SCRIPT_HEADER + "".join(f"#SBATCH {line}\n" for line in lines) + f"exec {command}\n"


def write_sbatch_scripts(
    pipeline: Pipeline,
    output_directory: Path,
    task_count: int | None,
    extra_directives: Sequence[str],
) -> Path:
    for directive in extra_directives:
        if not re.fullmatch(r"--?[A-Za-z][^\x00-\x1f]*", directive):
            raise GpumethError(f"--directive cannot be {directive!r}. Write it like --account=lab.")
    size, resources = _estimate_input_size(pipeline), pipeline.resources
    if task_count is None:
        task_count = min(math.ceil(size.sample_count / _SAMPLES_PER_TASK) or 1, _MAX_TASK_COUNT)
    if not 1 <= task_count <= _MAX_TASK_COUNT:
        raise GpumethError(f"--parts must be from 1 to {_MAX_TASK_COUNT:,}.")
    uses_cluster = resources.get("scheduler", "threads") not in ("threads", "processes")
    core_count = (
        _DEFAULT_CORE_COUNT if uses_cluster else resources.get("workers", _DEFAULT_CORE_COUNT)
    )
    import_stage = pipeline.get_stage("import")
    shard_width = import_stage.options.get("shard_samples", 8) if import_stage else 8
    overhead_bytes = _OVERHEAD_BYTES + _OVERHEAD_BYTES_PER_SAMPLE * size.sample_count
    partition_bytes = core_count * shard_width * estimate_bytes_per_array(size.probe_count)
    # The smallest partition of an analysis is 4,096 probes of all samples.
    analysis_bytes = max(partition_bytes, core_count * 16 * 4096 * size.sample_count, 2**30)

    def format_memory_request(required_bytes: int) -> str:
        """Return `--mem`. Without `memory` in the file, gpumeth uses a fraction of it."""
        configured_bytes = parse_memory(resources["memory"]) if "memory" in resources else 0
        request_bytes = configured_bytes or required_bytes / PARTITION_MEMORY_FRACTION
        return f"{math.ceil((request_bytes + overhead_bytes) / 2**20)}M"

    value_billions = size.sample_count * size.probe_count / 1e9
    table_seconds = size.table_value_count / 1e9 * _SECONDS_PER_BILLION["table"]
    array_seconds = size.sample_count * _SECONDS_PER_ARRAY
    default_rate = _SECONDS_PER_BILLION[""]
    analysis_rate = default_rate + sum(
        _SECONDS_PER_BILLION.get(stage.name, default_rate)
        for stage in pipeline.stages
        if stage.name not in ("import", "normalize")
    )
    core_seconds = {
        "plan": core_count * (table_seconds + array_seconds),
        "part": (value_billions * _SECONDS_PER_BILLION["import"] + array_seconds) / task_count,
        "finalise": value_billions * analysis_rate,
    }
    job_bytes = {"plan": partition_bytes, "part": partition_bytes, "finalise": analysis_bytes}
    gpu_directives = {"gpus": 1} if resources.get("device") == "gpu" else {}
    for job, required_bytes in job_bytes.items():
        directives = {
            "job-name": f"gpumeth-{job}",
            **({"array": f"1-{task_count}"} if job == "part" else {}),
            "cpus-per-task": core_count,
            "mem": format_memory_request(required_bytes),
            "time": _estimate_minutes(core_seconds[job], core_count),
            **gpu_directives,
            "output": f"{job}-%A_%a.log" if job == "part" else f"{job}-%j.log",
            "open-mode": "append",
        }
        command = shlex.join([sys.executable, "-m", "gpumeth", "jobs", job, str(pipeline.path)])
        if job == "part":
            command += f' "$SLURM_ARRAY_TASK_ID" --of {task_count}'
        script = _format_script(directives, extra_directives, command)
        with open_atomic(output_directory / f"{job}.sbatch") as file:
            file.write(script.encode(errors="surrogateescape"))
    with open_atomic(submit_path := output_directory / "submit.sh") as file:
        file.write(_SUBMIT_SCRIPT.encode())
    submit_path.chmod(0o755)
    return submit_path


_SUBMIT_SCRIPT = """#!/bin/bash
# Submits the three jobs, and prints the last one's id. Run it again to resume or to add arrays.
set -euo pipefail
cd -- "$(dirname -- "$0")"
submit_after() {
  sbatch --parsable --kill-on-invalid-dep=yes --dependency="afterok:${1%%;*}" "$2"
}
plan=$(sbatch --parsable plan.sbatch)
parts=$(submit_after "$plan" part.sbatch)
submit_after "$parts" finalise.sbatch
"""
