"""Writing workbooks for tests."""

import pandas as pd


def write_workbook(path, **sheets):
    """Write each DataFrame, without its index, to the tab of its keyword, and return `path`."""
    with pd.ExcelWriter(path) as workbook:
        for name, table in sheets.items():
            table.to_excel(workbook, sheet_name=name, index=False)
    return path
