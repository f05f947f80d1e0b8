"""Reading a pickled dict of plain values and integer arrays without running anything it names.

Even NumPy's own constructors are not safe to offer, as they can build object arrays from raw
addresses. The pickle gets stand-ins that only note their arguments.
"""

import io
import pickle
from typing import Any

import numpy as np

_INTEGER_CODES = {"i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}


class _DType:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.big_endian = state[1] in (">", b">")

    def read(self, content: bytes) -> np.ndarray:
        if self.code not in _INTEGER_CODES:
            raise pickle.UnpicklingError(f"it holds an array of type {self.code!r}")
        return np.frombuffer(content, dtype=(">" if self.big_endian else "<") + self.code)


class _Array:
    """Keeps the real array out of the pickle's reach."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        self.fill(content, dtype, shape, "F" if fortran else "C")

    def fill(self, content: bytes, dtype: _DType, shape: tuple[int, ...], order: Any) -> "_Array":
        self.values = _DType.read(dtype, content).reshape(shape, order=order)
        return self


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            ("numpy", "dtype"): lambda *args: _DType(*args),
            ("numpy", "ndarray"): None,
            ("numpy", "_reconstruct"): lambda *args: _Array(),
            ("numpy", "_frombuffer"): lambda *args: _Array().fill(*args),
            ("numpy", "scalar"): lambda dtype, content: int(_DType.read(dtype, content)[0]),
            ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),
        }
        key = (module.partition(".")[0], name)
        if key not in stand_ins:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return stand_ins[key]


def load_plain_pickle(content: bytes) -> dict[Any, Any]:
    """The dict, or an UnpicklingError with the cause."""
    try:
        loaded = _PlainUnpickler(io.BytesIO(content), encoding="bytes").load()
        return {k: v.values if isinstance(v, _Array) else v for k, v in loaded.items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise pickle.UnpicklingError(str(error) or type(error).__name__) from None
