"""Requests to object storage, through the optional fsspec, with another try after a fault."""

import errno
import os
import random
import threading
import time
from collections.abc import Callable
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

from latentprep.core.errors import Outage, UsageError
from latentprep.core.hashing import Stamp, digest

T = TypeVar("T")

PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds, before each further try
WEB_PROTOCOLS = ("http", "https")

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
# The first of these that a storage gives. S3's times are finer in a listing than for one object.
_VERSIONS = ("ETag", "generation", "blob_id", "etag", "Last-Modified", "mtime", "created")
_LACKS_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "GatedRepoError")

_connecting = threading.Lock()


def check_protocol(address: str) -> None:
    """Raise `UsageError` unless this kind of address can be read here. It makes no request."""
    protocol = address.partition("://")[0]
    needed = [name for name in ("fsspec", _PACKAGES.get(protocol)) if name and not find_spec(name)]
    if needed:
        raise UsageError(f"{address}: to read such an address, run: pip install {' '.join(needed)}")
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        raise UsageError(
            f"{address}: cannot be read ({error}). Try s3://, gs:// or hf://"
        ) from error


def request(address: str, ask: Callable[[Any, str], T]) -> T:
    """Return `ask(file_system, path)`, or raise `FileNotFoundError` or `Outage`."""
    protocol, _, path = address.partition("://")
    pauses = iter(PAUSES)
    while True:
        try:
            with _connecting:
                system = _file_system(protocol, path.partition("/")[0], os.getpid())
            return ask(system, address)
        except MemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - each storage's library has errors of its own
            failure = _failure(address, error)
        if failure.errno != errno.EIO or (pause := next(pauses, None)) is None:
            raise failure  # without the library's own error, whose text may hold a credential
        time.sleep(pause * random.uniform(1, 1.5))  # so that workers do not all return at once


def stamp_from(address: str, details: dict[str, Any]) -> Stamp:
    """Return an object's stamp, which is the same from its folder's listing as on its own."""
    version = next(filter(None, map(details.get, _VERSIONS)), None)
    if version is None or details["size"] is None:
        raise Outage(
            errno.ENOTSUP,
            "its storage gives no size, or no sign of a change such as an ETag. Download it.",
            address,
        )
    version = version.timestamp() if isinstance(version, datetime) else version
    return int(details["size"]), int(digest(details["size"], version)[:15], 16), 0


@cache
def _file_system(protocol: str, host: str, process_id: int) -> Any:
    """Threads share one, but a forked process cannot use its parent's connections."""
    import fsspec

    system, _ = fsspec.core.url_to_fs(
        f"{protocol}://{host}", use_listings_cache=False, skip_instance_cache=True
    )
    return system


def _failure(address: str, error: BaseException) -> OSError:
    if address.partition("://")[0] in WEB_PROTOCOLS:
        error = error.__cause__ or error  # fsspec calls a page missing whatever went wrong
    status, kind = getattr(error, "status", None), type(error).__name__
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), address)
    if isinstance(error, ImportError):
        package = _PACKAGES.get(address.partition("://")[0], "")
        return Outage(errno.ENOTSUP, f"to read it, run: pip install fsspec {package}", address)
    if isinstance(error, PermissionError) or status in (401, 403) or kind in _LACKS_CREDENTIALS:
        problem = f"its storage refuses access ({kind}). Check your credentials, and run again."
        return Outage(errno.EACCES, problem, address)
    problem = f"its storage is out of reach ({kind}). Check the network, and run again."
    return Outage(errno.EIO, problem, address)
