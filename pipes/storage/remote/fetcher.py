"""The fetcher process, run as a script. It ends when the process that started it does."""

import contextlib
import importlib
import json
import os
import resource
import socket
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_LOOK_UP_SECONDS = 0.5


def main(package: str, search_path: str, parent: str) -> None:
    """Serve each connection that arrives on the socket at standard input."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.closerange(3, min(soft, 65_536))
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    sys.path[:] = json.loads(search_path)
    operations = _operations(package)
    control = socket.socket(fileno=0)
    control.settimeout(_LOOK_UP_SECONDS)  # the parent's children may keep it open
    while os.getppid() == int(parent):
        with contextlib.suppress(TimeoutError, ConnectionError):
            if not (descriptors := socket.recv_fds(control, 1, 1)[1]):
                break
            threading.Thread(target=_serve, args=(Connection(descriptors[0]), operations)).start()
    os._exit(0)


def _operations(package: str) -> dict[str, Callable[..., Any]]:
    # Stub the parent packages, so that this process does not spend seconds importing torch.
    name = package
    for folder in Path(__file__).parents[1:3]:
        name = name.rpartition(".")[0]
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    transfers = importlib.import_module(f"{package}.transfers")
    queue = transfers.Transfers()
    stores = importlib.import_module(f"{package}.stores")
    requests = ("stat", "list_folder", "read_range", "read", "put", "delete", "ask_hub")
    return {
        **{name: getattr(queue, name) for name in ("hint", "request", "fetch", "forget")},
        **{name: getattr(stores, name) for name in requests},
        "resolve": transfers.resolve,
    }


def _serve(connection: Connection, operations: dict[str, Callable[..., Any]]) -> None:
    with connection, contextlib.suppress(EOFError, OSError):
        while True:
            operation, arguments = connection.recv()
            try:
                answer = operations[operation](*arguments)
            except Exception as error:
                answer = error
            connection.send(answer)
    operations["forget"]()


if __name__ == "__main__":
    main(*sys.argv[1:])
