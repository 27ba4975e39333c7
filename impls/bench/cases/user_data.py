"""Logits that the user supplies, as an array or as a file."""

from pathlib import Path

import numpy as np

import impls

_SAVE_HINT = 'Save only the logits, with numpy.save("logits.npy", x).'


def to_logits(array: np.ndarray) -> np.ndarray:
    """Convert to the float array that the backends would compute on, or raise their error."""
    dtype = impls.backend("numpy").logsumexp(array, None).dtype
    logits = np.atleast_1d(np.ma.filled(np.ma.asarray(array, dtype), -np.inf))
    if not logits.size:
        raise ValueError(f"x is empty, with shape {logits.shape}")
    return np.asarray(logits)


def read_logits(path: Path) -> np.ndarray:
    """Read a .npy file, or a .npz file that holds exactly one array."""
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except MemoryError as error:
            raise MemoryError(f"{path} does not fit in memory: {error}") from error
        except Exception:  # a damaged header can raise nearly any exception
            arrays = {}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(f"{path} is not a valid .npy or .npz file of numbers. {_SAVE_HINT}")
    if len(arrays) > 1:
        raise ValueError(f"{path} holds several arrays: {', '.join(arrays)}. {_SAVE_HINT}")
    try:
        return to_logits(*arrays.values())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold logits: {error}") from error
