"""`gpumeth samples`."""

from typing import Annotated

from gpumeth.arguments import as_sheet, as_store, is_workbook
from gpumeth.commands.declaration import command
from gpumeth.errors import GpumethError, format_count
from gpumeth.options import DataFrame, InputFile, Option, Paths, StorePath, Table, Where
from gpumeth.registry import Arguments


def _print_samples(table: DataFrame, arguments: Arguments) -> None:
    store = arguments["store"]
    if arguments["dry_run"]:
        print(f"Would erase {format_count(len(table), 'sample')} from {store}:")
        for sample_id in table.index:
            print(sample_id)
    elif any(arguments[name] for name in ("update", "exclude", "include", "remove")):
        if ids := table.attrs.get("removed"):
            print(f"Erased {format_count(len(ids), 'sample')} from {store}:", *ids, sep="\n")
        excluded_count = sum(table.get("excluded", ()))
        print(f"{store}: {format_count(len(table), 'sample')}, {excluded_count:,} excluded.")
    else:
        print(table.filter(regex="^(slide|position|excluded|.*_status)$").to_string(na_rep=""))


@command("samples", 82, summarize=_print_samples)
def samples(
    store: StorePath,
    *,
    update: Annotated[
        Table | None, Option("Set columns from this sample sheet."), InputFile()
    ] = None,
    sheet_name: Annotated[str | None, Option("The worksheet of the sample sheet.")] = None,
    exclude: Annotated[
        Paths | None, Option("Omit these samples from exports and analyses.")
    ] = None,
    include: Annotated[Paths | None, Option("Undo the exclusion of these samples.")] = None,
    remove: Annotated[Paths | None, Option("Erase these samples permanently.")] = None,
    where: Where = None,
    dry_run: Annotated[
        bool, Option("List the samples that would be erased, and change nothing.")
    ] = False,
    yes: Annotated[
        bool, Option("Confirm erasing many samples, or every row of a table with other columns.")
    ] = False,
) -> DataFrame:
    """List, annotate, exclude or erase the samples of a store.

    Give samples as ids separated by commas, or as a file of ids. The changes are atomic.

    Returns
    -------
    DataFrame
        The sample table after any changes, with the erased ids in `attrs["removed"]`. With
        `dry_run`, only the rows that would be erased.
    """
    from gpumeth.io.sample_sheet.reader import match_sheet_rows
    from gpumeth.io.sample_sheet.update import apply_sheet
    from gpumeth.io.tables.id_lists import read_sample_list
    from gpumeth.store.reader import Store
    from gpumeth.store.sample_removal import set_excluded
    from gpumeth.store.selection import build_sample_view
    from gpumeth.store.writer import open_writer

    if sheet_name is not None and not is_workbook(update):
        raise GpumethError("--sheet-name selects a worksheet, but --update is not a workbook.")
    path, removed_ids = as_store(store), []
    has_edits = any(change is not None for change in (update, exclude, include))
    if dry_run and (has_edits or remove is None):
        raise GpumethError(
            "--dry-run previews --remove. Give it with --remove and no other change."
        )
    if not has_edits and remove is None:
        return build_sample_view(Store(path), where)
    if where is not None:
        raise GpumethError(
            "--where only selects the samples to list. Omit it when editing samples."
        )
    from gpumeth.ingest.removal import erase_samples, preview_removal
    from gpumeth.methods.quality_control.driver import update_qc_status

    if dry_run and remove is not None:
        reader = Store(path, skip_corrupt_columns=True)
        columns = preview_removal(reader, read_sample_list(remove, reader))
        return build_sample_view(reader, column_subset=columns)
    with open_writer(path, skip_corrupt_columns=not has_edits) as writer:
        if update is not None:
            sheet = as_sheet(update, sheet_name)
            apply_sheet(writer, sheet, match_sheet_rows(sheet, writer.samples), is_update=True)
            writer.append_history("update")
        for ids, is_excluded in ((exclude, True), (include, False)):
            if ids is not None:
                set_excluded(writer, read_sample_list(ids, writer).ids, is_excluded)
        if remove is None:
            update_qc_status(writer)
            writer.commit()
        else:
            removed_ids = erase_samples(writer, read_sample_list(remove, writer), is_confirmed=yes)
    table = build_sample_view(Store(path, skip_corrupt_columns=not has_edits))
    if remove is not None:
        table.attrs["removed"] = removed_ids
    return table
