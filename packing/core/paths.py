"""Local and remote files behind one set of calls. A path is a string: absolute on this machine, or an fsspec URL."""

import contextlib
import fnmatch
import functools
import glob
import hashlib
import io
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from packing.core.files import atomic_file, locked

T = TypeVar("T")

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_WEB = re.compile(r"(?i)https?://")
# A password, a web address's user (which is often a token), or a query that signs the request.
_CREDENTIALS = re.compile(
    r"(?i)://[^/@:\s]*:(?!\d+/)[^@\s]*@|https?://[^/@\s]*@"
    r"|[?&][\w.-]*(?:sig|signature|token|key|keyid|secret|pass|password|pwd|jwt|credential|auth)="
)
_PRIVATE_PARTS = re.compile(
    r"(?i)(?<=://)[^/@:\s]*:(?!\d+/)[^@\s]*@|(?:(?<=http://)|(?<=https://))[^/@\s]*@|\?[\w.-]+=[^\s'\"]*"
)
# Tags that are made from the content mean the same at any address. The others need the address beside them.
_CONTENT_TAGS = ("md5Hash", "blob_id")
_CHANGE_TAGS = ("ETag", "etag", "generation", "Last-Modified", "last_modified", "mtime", "created")
HUB_LOGIN = "run `hf auth login` with a valid token and, for a gated dataset, accept its terms on its page"
_RETRY_SECONDS = (0.2, 0.5, 1, 2, 4, 8)
_BUFFER_BYTES = 4 << 20
_MOST_WITHOUT_RANGES = 16 << 20
_HUB_AT_A_COMMIT = re.compile(r"hf://[^@]*@[0-9a-f]{40}(?:/|$)")
_DOWNLOAD_BYTES = 32 << 20
_copies: dict[str, Callable[[], str]] = {}  # For each URL in an open `fetched`, what gives its copy.
_hub_is_fresh: list[bool] = []  # For each open `one_listing`: whether it has dropped the older listings.


class AccessError(PermissionError, ConnectionError):
    """The store refuses us. Like a lost connection, that is no fault of the data."""


class Info(NamedTuple):
    size: int
    version: str | None  # What a remote store changes whenever the content changes. None where there is no such tag.


def is_url(path: str | os.PathLike[str]) -> bool:
    return isinstance(path, str) and path[:1] != "/" and _URL.match(path) is not None


def is_web(path: str) -> bool:
    return path[:1] != "/" and _WEB.match(path) is not None


def _is_hub(path: str) -> bool:
    return path.startswith("hf://")


def redacted(text: str) -> str:
    """The text without the user, the password and the query of any URL in it."""
    return _PRIVATE_PARTS.sub("", text)


def absolute(path: str | os.PathLike[str], root: str | os.PathLike[str] | None = None) -> str:
    """Paths end up in plans and messages, so a URL that holds credentials is refused here."""
    text = os.fspath(path).removeprefix("file://")
    if not is_url(text):
        local = Path(text).expanduser()
        if root is not None and is_url(root) and not local.is_absolute():
            return join(str(root), text)
        return str(Path(root or "", local).absolute())
    if _CREDENTIALS.search(text):
        raise ValueError(
            f"The URL {redacted(text)} was given with credentials in it, which would be saved with the plan. Leave "
            "them out, and give them as the store's own tools take them, or in fsspec's settings (~/.config/fsspec)."
        )
    return text if text.endswith("://") else text.rstrip("/")


def join(folder: str, relative: str) -> str:
    return f"{folder.removesuffix('/')}/{relative}"


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def name(path: str) -> str:
    return (path.partition("?")[0] if is_web(path) else path).rpartition("/")[2]


def resolved(path: str) -> str:
    """Without links."""
    return path if is_url(path) else os.path.realpath(path)


def filesystem(url: str) -> tuple[Any, str]:
    """The URL's fsspec file system, and its path there."""
    system, inner = _connected(url)
    # A remembered listing would hide a change. At a commit there is none, and the hub counts requests.
    if not _is_hub(url):
        system.invalidate_cache()
    elif not (_HUB_AT_A_COMMIT.match(url) or any(_hub_is_fresh)):
        system.dircache.clear()
        _hub_is_fresh[:] = [True] * len(_hub_is_fresh)
    return system, inner


@contextlib.contextmanager
def one_listing() -> Iterator[None]:
    """For asking about many files at once. The hub then lists each folder once, and not for each of its files."""
    _hub_is_fresh.append(False)
    try:
        yield
    finally:
        _hub_is_fresh.pop()


def _connected(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        return (_hub(os.getpid())[0], url.removeprefix("hf://")) if _is_hub(url) else fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise ModuleNotFoundError(f"{redacted(url)} cannot be read: {error}") from None
    except ValueError as error:
        raise ValueError(redacted(f"{url} is not a URL that fsspec knows ({error}).")) from None


@functools.cache
def _hub(_process: int) -> tuple[Any, threading.Lock]:
    """One client for all threads, where fsspec would give each its own, with its own listings."""
    import fsspec

    return fsspec.filesystem("hf", skip_instance_cache=True), threading.Lock()


def retried(url: str, call: Callable[[], T]) -> T:
    """Repeats a call that fails in a way that may pass. What lasts is a ConnectionError, and never a broken row."""
    for pause in (*_RETRY_SECONDS, None):
        try:
            return call()
        except Exception as error:  # Each store's client has kinds of its own.
            # fsspec reports any failure of a web server as a missing file, and so a refusal of the hub's.
            is_wrapped = is_web(url) or http_status(error.__cause__) is not None
            cause = error.__cause__ if is_wrapped and error.__cause__ else error
            status, said = http_status(error) or http_status(cause), redacted(f"{type(cause).__name__}: {cause}")
            if isinstance(cause, FileNotFoundError | NotADirectoryError) or status in (404, 410):
                raise FileNotFoundError(f"{redacted(url)} does not exist.") from None
            if isinstance(cause, PermissionError) or status in (401, 403) or _is_about_credentials(cause):
                _hub.cache_clear()  # It would remember the refusal after a login.
                advice = HUB_LOGIN if _is_hub(url) else "check your credentials"
                raise AccessError(f"Access to {redacted(url)} is refused ({said}); {advice}.") from None
            if pause is None:
                break
            time.sleep(pause)
    raise ConnectionError(f"{redacted(url)} failed {len(_RETRY_SECONDS) + 1} times in a row ({said}); try again later.")


def http_status(error: BaseException | None) -> int | None:
    """As aiohttp and the hub's client give it."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _is_about_credentials(error: BaseException) -> bool:
    response = getattr(error.__cause__, "response", None)  # S3's codes, such as InvalidToken.
    code = response.get("Error", {}).get("Code", "") if isinstance(response, dict) else ""
    return bool(re.search("Credential|Token", type(error).__name__ + code))


def _details(url: str) -> dict[str, Any]:
    with _hub(os.getpid())[1] if _is_hub(url) else contextlib.nullcontext():  # So that threads share a listing.
        system, inner = filesystem(url)
        return retried(url, lambda: system.info(inner))


def _kind(url: str) -> str | None:
    try:
        return _details(url)["type"]
    except FileNotFoundError:
        return None


def is_file(path: str) -> bool:
    return _kind(path) == "file" if is_url(path) else os.path.isfile(path)  # noqa: PTH113 (no error for a long name)


def is_dir(path: str) -> bool:
    return _kind(path) == "directory" if is_url(path) else os.path.isdir(path)  # noqa: PTH112


def info(path: str) -> Info:
    if not is_url(path):
        return Info(Path(path).stat().st_size, None)
    details = _details(path)
    if details["type"] != "file":
        raise FileNotFoundError(f"{path} is not a file.")
    if details.get("size") is None:
        raise ValueError(f"The server does not give the size of {path}, so a cut copy would pass; download it first.")
    for tag in ("ETag",) if path.startswith(("s3://", "s3a://")) else _CONTENT_TAGS:
        if details.get(tag):
            return Info(details["size"], str(details[tag]).strip('"'))
    change = next((details[tag] for tag in _CHANGE_TAGS if details.get(tag)), None)
    return Info(details["size"], change and f"{path} {change}")


def children(folder: str) -> list[tuple[str, bool]]:
    """Each entry's name and whether it is a folder, by name."""
    if not is_url(folder):
        with os.scandir(folder) as entries:
            return sorted((entry.name, entry.is_dir()) for entry in entries)
    return _listing(folder, *filesystem(folder))


def _listing(url: str, system: Any, inner: str) -> list[tuple[str, bool]]:
    listed = retried(url, lambda: system.ls(inner, detail=True))
    kinds = {each["name"].rstrip("/"): each["type"] == "directory" for each in listed}
    return sorted((name(path), is_folder) for path, is_folder in kinds.items() if path != inner.rstrip("/"))


def matches(pattern: str) -> list[tuple[str, bool]]:
    """What a glob matches and whether each is a folder, by path. As in a shell, `*` passes over hidden names."""
    if is_url(pattern):
        system, inner = filesystem(pattern)
        before, _, after = pattern.partition(inner)
        steps = inner.split("/")
        first = next(number for number, step in enumerate([*steps, "*"]) if glob.has_magic(step))
        list_folder = functools.cache(lambda folder: _listing(before + folder + after, system, folder))
        try:
            list_folder(top := "/".join(steps[:first]))
        except FileNotFoundError:
            return []
        found = [(before + path + after, is_folder) for path, is_folder in set(_walk(top, steps[first:], list_folder))]
    else:
        # The folders that exist are not patterns, whatever brackets their names have.
        base = next(folder for folder in Path(pattern).parents if folder.is_dir())
        inside = glob.glob(str(Path(pattern).relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
        found = [(path, is_dir(path)) for path in (join(str(base), each).rstrip("/") for each in inside)]
    return sorted(found, key=lambda each: each[0].split("/"))


def _walk(
    folder: str, steps: list[str], list_folder: Callable[[str], list[tuple[str, bool]]]
) -> Iterator[tuple[str, bool]]:
    """What matches the rest of a glob. fsspec's own walk leaves out any folder whose listing fails."""
    if not steps:
        yield folder, True
        return
    step, *rest = steps
    if step == "**":
        yield from _walk(folder, rest, list_folder)
    for entry, is_folder in list_folder(folder):
        if fnmatch.fnmatchcase(entry, step) and (step.startswith(".") or not entry.startswith(".")):
            path = join(folder, entry) if folder else entry
            if is_folder:
                yield from _walk(path, steps if step == "**" else rest, list_folder)
            elif not rest:
                yield path, False


def read_range(path: str, start: int, stop: int) -> bytes:
    """Exactly these bytes, or an error."""
    if stop <= start:
        return b""
    if is_url(path) and path not in _copies:
        data = _fetch(path, start, stop)
    else:
        with open_file(path) as file:
            file.seek(start)
            data = file.read(stop - start)
    if len(data) < stop - start:
        raise shortened(path)
    return data


def shortened(path: str) -> ValueError:
    return ValueError(f"{path} became shorter while it was being read; run again once it is complete.")


def _fetch(url: str, start: int, stop: int) -> bytes:
    system, inner = _connected(url)

    # The size is that of the plain file. A server that compresses would count the range in other bytes.
    how = {"headers": {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}} if is_web(url) else {}

    def size() -> int:
        return filesystem(url)[0].info(inner)["size"]

    def attempt() -> bytes:
        try:
            data = system.cat_file(inner, start=start, end=stop, **how)
            if len(data) == stop - start or len(data) == size():
                return data
            raise EOFError(f"{len(data):,} of {stop - start:,} bytes arrived")
        except Exception:
            if size() < stop:  # No fault of the connection's.
                return b""
            raise

    data = retried(url, attempt)
    if len(data) <= stop - start:
        return data
    if len(data) > _MOST_WITHOUT_RANGES:
        raise ValueError(f"The server of {url} sends the whole file when asked for a part of it; download it first.")
    return data[start:stop]


def read_bytes(path: str) -> bytes:
    return read_range(path, 0, info(path).size) if is_url(path) else Path(path).read_bytes()


class RangeFile(io.RawIOBase):
    """A file that is read range by range. It holds no descriptor and no connection, so it survives a fork."""

    def __init__(self, path: str, stop: int | None = None) -> None:
        self._path, self._size, self._position = path, stop or info(path).size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"{self._path} is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = read_range(self._path, self._position, min(self._position + len(buffer), self._size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""


def open_file(path: str, stop: int | None = None) -> BinaryIO:
    """Of a remote file, nothing is fetched from `stop` on."""
    path = _copies[path]() if path in _copies else path
    return io.BufferedReader(RangeFile(path, stop), _BUFFER_BYTES) if is_url(path) else open(path, "rb")  # noqa: PTH123


@contextlib.contextmanager
def fetched(files: Iterable[str], folder: Path) -> Iterator[None]:
    """Inside, the remote ones are read from copies in `folder`, each made at its first read. Processes share them."""
    urls = [file for file in files if is_url(file) and file not in _copies]
    _copies.update({url: functools.cache(functools.partial(_copy_of, url, folder)) for url in urls})
    try:
        yield
    finally:
        for url in urls:
            _copies.pop(url, None)


def copy_name(url: str) -> str:
    """How the names of its copies begin, in the folder of `fetched`."""
    return hashlib.sha256(url.encode()).hexdigest()[:24]


def _copy_of(url: str, folder: Path) -> str:
    seen = info(url)
    copy = folder / f"{copy_name(url)}-{copy_name(repr(seen))}"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(copy.with_suffix(".lock")):
        if not copy.exists():
            with atomic_file(copy) as file:
                for start in range(0, seen.size, _DOWNLOAD_BYTES):
                    file.write(_fetch(url, start, min(start + _DOWNLOAD_BYTES, seen.size)))
                if file.tell() != seen.size or info(url) != seen:
                    raise ValueError(f"{url} changed while it was being read; start again once it is at rest.")
    return str(copy)
