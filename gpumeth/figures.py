"""The report's figures, as functions that return a matplotlib Figure."""

import inspect
from collections.abc import Callable, Sequence

from matplotlib.figure import Figure

from gpumeth.arguments import as_list, as_store, make_engine
from gpumeth.errors import GpumethError
from gpumeth.reporting.data import ReportData
from gpumeth.reporting.plots import arrays, batch_effects
from gpumeth.reporting.plots.association import manhattan, qq, volcano
from gpumeth.store.reader import Store
from gpumeth.utils.filesystem import PathLike

__all__ = [
    "beta_densities",
    "components_against_variables",
    "controls_by_slide",
    "correction_shares",
    "manhattan",
    "pca",
    "probes_by_slide",
    "qq",
    "signal_mixtures",
    "signals_by_place",
    "variance_against_shift",
    "volcano",
]

_BATCH_REQUIREMENT = "a corrected layer, or two slides of three samples"
_DOCSTRING_TEMPLATE = """{description}

Parameters
----------
store : path
    The store's directory or s3:// URL.
layer : str, optional
    The layer to plot. Default: beta, or else beta_raw.{extra_parameters}

Returns
-------
Figure
    The matplotlib figure.

Raises
------
GpumethError
    If the store does not have {requirement}.
"""
_COLOUR_PARAMETER = """
colour : str, optional
    The sample column by which to colour the points."""
_PROBE_PARAMETER = """
probe : str or list of str, optional
    The ids of the probes to plot."""


def _wrap_plot_function(
    plot_function: Callable[..., Figure | None], requirement: str, extra_parameters: str = ""
) -> Callable[..., Figure]:
    """Return `plot_function` as a public function that takes a store instead of `ReportData`."""

    def plot_store(
        store: PathLike,
        *,
        layer: str | None = None,
        probe: str | Sequence[str] = (),
        **options: str | None,
    ) -> Figure:
        engine = make_engine({"device": "cpu", "scheduler": "threads"})
        report_data = ReportData(Store(as_store(store)), engine, layer, as_list(probe))
        if (figure := plot_function(report_data, **options)) is None:
            raise GpumethError(
                f"{plot_function.__name__} needs {requirement}, which {store} does not have."
            )
        return figure

    signature = inspect.signature(plot_store)
    _, *plot_parameters = inspect.signature(plot_function).parameters.values()
    parameters = list(signature.parameters.values())[:-1]
    parameters += [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in plot_parameters]
    plot_store.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    plot_store.__name__ = plot_function.__name__
    plot_store.__doc__ = _DOCSTRING_TEMPLATE.format(
        description=inspect.getdoc(plot_function),
        extra_parameters=extra_parameters,
        requirement=requirement,
    )
    return plot_store


beta_densities = _wrap_plot_function(arrays.beta_densities, "samples")
signal_mixtures = _wrap_plot_function(arrays.signal_mixtures, "a layer from GMQN")
controls_by_slide = _wrap_plot_function(arrays.controls_by_slide, "control metrics from `qc`")
signals_by_place = _wrap_plot_function(arrays.signals_by_place, "signals and a manifest")
pca = _wrap_plot_function(batch_effects.pca, "three samples", _COLOUR_PARAMETER)
components_against_variables = _wrap_plot_function(
    batch_effects.components_against_variables, "sample columns"
)
correction_shares = _wrap_plot_function(batch_effects.correction_shares, _BATCH_REQUIREMENT)
variance_against_shift = _wrap_plot_function(
    batch_effects.variance_against_shift, _BATCH_REQUIREMENT
)
probes_by_slide = _wrap_plot_function(
    batch_effects.probes_by_slide, _BATCH_REQUIREMENT, _PROBE_PARAMETER
)
