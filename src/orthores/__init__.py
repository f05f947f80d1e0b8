"""The orthogonal residual update (Oh et al., arXiv 2505.11881), and tools to study it.

Names are imported on first use, so the update costs no import of Lightning or timm.
"""

import importlib
from typing import TYPE_CHECKING, Any

from orthores.version import VERSION

if TYPE_CHECKING:
    from orthores.analysis.inspecting import inspect
    from orthores.errors import InputError
    from orthores.exchange import load, save
    from orthores.models import create_model, load_authors_weights
    from orthores.reports import load_runs
    from orthores.residual.installing import apply_policy
    from orthores.residual.probe import measure_stream
    from orthores.residual.projection import orthogonal_update, split_branch
    from orthores.residual.site import ResidualSite, advance, find_sites, site_rules
    from orthores.retrofitting import retrofit
    from orthores.runs.fit import fit

__version__ = VERSION

__all__ = [
    "InputError",
    "ResidualSite",
    "advance",
    "apply_policy",
    "create_model",
    "find_sites",
    "fit",
    "inspect",
    "load",
    "load_authors_weights",
    "load_runs",
    "measure_stream",
    "orthogonal_update",
    "retrofit",
    "save",
    "site_rules",
    "split_branch",
]

_HOMES = {
    "analysis.inspecting": ("inspect",),
    "errors": ("InputError",),
    "exchange": ("load", "save"),
    "models": ("create_model", "load_authors_weights"),
    "reports": ("load_runs",),
    "residual.installing": ("apply_policy",),
    "residual.probe": ("measure_stream",),
    "residual.projection": ("orthogonal_update", "split_branch"),
    "residual.site": ("ResidualSite", "advance", "find_sites", "site_rules"),
    "retrofitting": ("retrofit",),
    "runs.fit": ("fit",),
}


def __getattr__(name: str) -> Any:
    if name in ("huggingface", "policies", "testing"):
        return importlib.import_module(f"orthores.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"orthores.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'orthores' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "policies", "testing"]
