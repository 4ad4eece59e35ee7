"""`gpumeth info`."""

import json
from typing import Annotated, Any, TypedDict

from gpumeth.arguments import as_store
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import MAX_LISTED_FAILURES
from gpumeth.errors import format_count
from gpumeth.options import Option, StorePath
from gpumeth.registry import Arguments


class _InfoCliOptions(TypedDict, total=False):
    as_json: Annotated[
        bool, Option("Print JSON, with options and history.", flag="--json", default=False)
    ]


def _format_layer(name: str, layer: dict[str, Any]) -> str:
    description = layer.get("meaning") or layer["method"]
    if "gmqn" in layer["method"]:
        description += f", {layer['options']['map']} map"
    samples = format_count(layer["samples"], "sample")
    return f"  {name:<14}{samples}; {description} (gpumeth {layer['version']})"


def _print_description(details: dict[str, Any], arguments: Arguments) -> None:
    if arguments["as_json"]:
        print(json.dumps(details, indent=2))
        return
    statuses = [f"{count:,} {status}" for status, count in details["status"].items()]
    values = [
        f"{count:,} {name[7:].replace('_', ' ')}" for name, count in details["values"].items()
    ]
    manifest, excluded_count = details["manifest"], details["excluded"]
    if details["failed_qc"]:
        statuses.append(f"{details['failed_qc']:,} failed quality control")
    manifest_text = manifest and f"{manifest['file']} (SHA-256 {manifest['sha256'][:12]})"
    fields = {
        "store": f"{details['path']} (format {details['format']}, commit {details['commit']})",
        "platform": " ".join([details["platform"] or "unknown", details["genome"]]).strip(),
        "manifest": manifest_text or "none",
        "probes": f"{details['probes']:,}",
        "samples": f"{details['samples']:,}: {', '.join(statuses)}; {excluded_count:,} excluded",
        "values": ", ".join(values),
        "columns": ", ".join(details["columns"]),
    }
    for label, text in fields.items():
        print(f"{label:<10}{text}")
    print("layers")
    for name, layer in details["layers"].items():
        print(_format_layer(name, layer))
    for hint in details["hints"]:
        print(f"{'hint':<10}{hint}")
    for failure in details["failures"][:MAX_LISTED_FAILURES]:
        print("failed    {sample_id} ({step}): {reason}".format(**failure))
    if (unlisted_count := len(details["failures"]) - MAX_LISTED_FAILURES) > 0:
        print(f"failed    and {unlisted_count:,} more; `gpumeth export --layer samples` lists all")


@command("info", 83, summarize=_print_description, cli_options=_InfoCliOptions)
def info(store: StorePath) -> dict[str, Any]:
    """Describe a store's samples, layers and provenance.

    Returns
    -------
    dict
        The description, with only JSON-serializable values.
    """
    from gpumeth.methods.normalization.config import NormalizationConfig, format_rebuild_hint
    from gpumeth.store.inspection import describe_store
    from gpumeth.store.reader import Store

    description = describe_store(Store(as_store(store)))
    hints = [
        format_rebuild_hint(description["path"], name, NormalizationConfig.from_json(layer))
        for name, layer in description["layers"].items()
        if "gmqn" in layer["method"]
    ]
    return description | {"hints": list(filter(None, hints))}
