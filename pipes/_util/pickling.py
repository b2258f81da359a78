"""Makes lambdas and closures picklable, for spawned workers."""

import pickle
from typing import Any

import cloudpickle

from ..errors import UsageError


class _ByValue:
    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._payload,)


def picklable(value: Any) -> Any:
    """Wrap `value` so that it can be pickled, even if it is or holds a lambda."""
    if isinstance(value, dict):
        return {name: picklable(part) for name, part in value.items()}
    if not callable(value):
        return value
    try:
        pickle.dumps(value)
    except Exception:
        try:
            return _ByValue(cloudpickle.dumps(value))
        except Exception as error:
            raise UsageError(
                f"{value!r} cannot be sent to another process ({error}). Create what it holds "
                "inside the function, or pass multiprocessing_context='fork' to the DataLoader."
            ) from error
    return value
