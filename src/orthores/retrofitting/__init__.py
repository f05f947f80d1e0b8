"""Residual sites for models that others wrote.

`tracing` finds the residual additions of an example pass, `planning` matches them with the
`registry`, `rewriting` turns them into calls of sites, and `installing` proves the result.
"""

from orthores.retrofitting.installing import retrofit
from orthores.retrofitting.registry import register_block

__all__ = ["register_block", "retrofit"]
