"""The shared tier: entries under an fsspec URL, laid out as in a cache directory."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from jitkern._base.errors import RemoteError
from jitkern._base.locking import importing
from jitkern._base.memo import Memo
from jitkern._model.entry import MAX_BYTES, Entry
from jitkern._storage import store
from jitkern._storage.store import ROOT, Store

R = TypeVar("R")

# Listing a whole tier takes many requests, and comes after one that showed the server to answer.
_LISTING_TIMEOUTS = 30
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")

# By process too, since a forked child cannot use its parent's connections.
_connections: Memo[tuple[int, str], tuple[Any, str]] = Memo()


@contextmanager
def _absence() -> Iterator[None]:
    """Suppress the error for a file that is not there, and for nothing else.

    fsspec gives the same for an HTTP server that refuses or is down, and for a mistyped bucket.
    """
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = error.__cause__
        answer = getattr(cause, "response", None)
        if isinstance(answer, dict) and answer.get("Error", {}).get("Code") == "NoSuchBucket":
            raise
        from_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
        if cause and from_http and getattr(cause, "status", None) not in (404, 410):
            raise cause from None


class Remote:
    """A shared tier. Every method returns within the timeout, or raises `RemoteError`."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout

    def __str__(self) -> str:
        return _SECRETS.sub("", self._url)

    def read(self, name: str) -> Entry | None:
        """The entry of that name, or `None` if there is none. Raises `DamagedEntry`."""

        def download(fs: Any, root: str) -> tuple[int, bytes] | None:
            with _absence(), fs.open(f"{root}/{name}", "rb") as file:
                # Not every back end's file knows its size.
                size = getattr(file, "size", None) or 0
                data = file.read(size or MAX_BYTES + 1) if size <= MAX_BYTES else b""
                return size or len(data), data
            return None

        if (found := self._call(download)) is None:
            return None
        store.check_size(found[0])
        return store.decode_named(found[1], name)

    def versions(self, recipe: Mapping[str, Any]) -> list[str]:
        """The names of the key's entries from every compiler version, newest first."""
        folder = store.folder_name(recipe)

        def listing(fs: Any, root: str) -> list[str]:
            with _absence():
                return list(fs.ls(f"{root}/{folder}", detail=False))
            return []

        files = store.newest_first(path.rpartition("/")[2] for path in self._call(listing))
        return [f"{folder}/{file}" for file in files]

    def exists(self) -> bool:
        def look(fs: Any, root: str) -> bool:
            # Not `fs.exists`, which also answers no when the server does not answer at all.
            with _absence():
                return bool(fs.info(root))
            return False

        return self._call(look)

    def sizes(self) -> dict[str, int]:
        """The name and size of every file that lies where an entry would."""

        def listing(fs: Any, root: str) -> dict[str, int]:
            with _absence():  # `find` hides a failure
                fs.ls(f"{root}/{ROOT}", detail=False)
            found = fs.find(f"{root}/{ROOT}", detail=True)
            return {path.removeprefix(f"{root}/"): info["size"] for path, info in found.items()}

        files = self._call(listing, _LISTING_TIMEOUTS)
        return {name: files[name] or 0 for name in sorted(files) if store.is_entry_name(name)}

    def publish(self, entry: Entry) -> None:
        def upload(fs: Any, root: str) -> None:
            from fsspec.implementations.cached import CachingFileSystem
            from fsspec.implementations.local import LocalFileSystem

            while isinstance(fs, CachingFileSystem):  # a local copy is of no use to a writer
                fs = fs.fs
            if isinstance(fs, LocalFileSystem):  # an object appears whole; a file needs a rename
                Store(Path(root)).publish(entry)
                return
            path = f"{root}/{store.entry_name(entry.recipe, entry.compiler_version)}"
            if not fs.async_impl:  # object stores have no folders, and would make a bucket
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.pipe_file(path, entry.encode())

        self._call(upload)

    def _call(self, action: Callable[[Any, str], R], timeouts: int = 1) -> R:
        """Run on a thread that can be abandoned: fsspec's back ends share no timeout option."""
        outcome: queue.SimpleQueue[tuple[R | None, Exception | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                fs, root = self._connect()
                fs.invalidate_cache()
                outcome.put((action(fs, root), None))
            except Exception as error:
                outcome.put((None, error))

        seconds = self._timeout * timeouts
        try:
            self._import_back_end()
            threading.Thread(target=run, name="jitkern-remote", daemon=True).start()
            result, error = outcome.get(timeout=seconds)
            if error is not None:
                raise error
        except queue.Empty:
            cause = f"no answer in {seconds:g} s (JITKERN_REMOTE_TIMEOUT)"
        except ImportError as error:
            cause = f"{error}; it needs jitkern's remote extra and the URL's fsspec back end"
        except Exception as error:  # each back end has exceptions of its own
            cause = _SECRETS.sub("", f"{type(error).__name__}: {error}")
        else:
            return cast(R, result)
        raise RemoteError(f"cannot use the shared tier {self}: {cause}")

    def _import_back_end(self) -> None:
        """Import fsspec's back end outside the timeout: on a busy machine it takes seconds."""
        with importing:
            import fsspec

            protocol, _ = fsspec.core.split_protocol(self._url.rpartition("::")[2])
            fsspec.get_filesystem_class(protocol)

    def _connect(self) -> tuple[Any, str]:
        from fsspec import url_to_fs

        key = (os.getpid(), self._url)
        if key not in _connections:  # not `once`: a connection that hangs would keep its lock
            fs, root = url_to_fs(self._url, skip_instance_cache=True)
            _connections.setdefault(key, (fs, root.rstrip("/")))
        return _connections[key]
