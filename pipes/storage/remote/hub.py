"""The Hugging Face Hub, through huggingface_hub. Only the fetcher process imports this.

The library builds and parses each request, and `Client` carries it. A commit's content cannot
change, so it is requested once and kept in the cache.
"""

import contextlib
import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import Context, ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin

from ..._util.validate import import_optional
from ...errors import PipeError, UsageError
from ..cache import Cache, key_of
from ..names import origin_of, redact
from .client import Client, body_of, finish, status_of
from .hub_downloads import Downloads, OfflineError, offline
from .hub_names import HubPath
from .objects import (
    MissingError,
    Object,
    RefusedError,
    SizeAndVersion,
    missing,
    options_of,
    version_of,
)
from .retry import Unavailable, retried
from .web import MOST_ADDRESSES, Address, get_at, parts_of, range_of

hf = import_optional("huggingface_hub", "hub", "Reading from hf://")
# Releases of huggingface_hub differ in which fork of httpx they use.
_httpx = importlib.import_module(type(hf.get_session()).__module__.partition(".")[0])

_carrier: ContextVar[Callable[[Any], Any] | None] = ContextVar("carrier", default=None)


class _Transport(_httpx.BaseTransport):  # type: ignore[name-defined,misc]
    """Sends our stores' requests through our client, and all others through the library's."""

    def handle_request(self, request: Any) -> Any:
        carry = _carrier.get()
        return carry(request) if carry else _usual.send(request)


# Telemetry would go to the default server, even with a mirror.
hf.constants.HF_HUB_DISABLE_TELEMETRY = True
_usual = _httpx.Client()
_downloads = Downloads(Path(hf.constants.HF_HUB_CACHE))
hf.set_client_factory(lambda: _httpx.Client(transport=_Transport(), follow_redirects=True))


class HubStore:
    def __init__(self, root: str, options: bytes) -> None:
        self._options, given = options, options_of(options)
        self._endpoint = (given.get("endpoint") or hf.constants.ENDPOINT).rstrip("/")
        self._api = hf.HfApi(self._endpoint, token=False)
        self._client = Client(given.get("client_options", {}))
        self._addresses: dict[str, Address] = {}

    def commit_of(self, url: str, cache: Cache) -> str:
        """Resolve the revision of `url` to a commit. Offline, use the last known one."""
        place, key = HubPath.parse(url), key_of("commit", self._endpoint, url)
        if hf.constants.HF_HUB_OFFLINE:
            return str(cache.note(key, lambda: _downloads.commit_of(place)))
        commit = str(self._info(place, "sha"))
        cache.note(key, lambda: commit, commit.__eq__)
        return commit

    def card_of(self, url: str, cache: Cache) -> dict[str, Any]:
        """Get the dataset card: the YAML at the top of the repository's README."""

        try:
            ask = partial(self._info, HubPath.parse(url), "cardData")
            return dict(cache.note(key_of("card", self._endpoint, url), ask) or {})
        except OfflineError:
            readme = _downloads.snapshot(HubPath.parse(url)) / "README.md"
            return (hf.metadata_load(readme) or {}) if readme.exists() else {}

    def files_of(self, url: str, deep: bool, cache: Cache) -> dict[str, SizeAndVersion]:
        """List a folder's files, and cache the listing."""
        key = key_of("tree", self._endpoint, url, str(deep))
        try:
            files = cache.note(key, lambda: self.list(url, deep))
        except OfflineError:
            return _downloads.files_of(HubPath.parse(url), deep)
        return {name: (size, version) for name, (size, version) in files.items()}

    def list(self, url: str, deep: bool) -> dict[str, SizeAndVersion]:
        place, files = HubPath.parse(url), dict[str, SizeAndVersion]()
        where = {"revision": place.revision, "repo_type": "dataset", "recursive": deep}
        with contextlib.suppress(MissingError), self._asking(place):
            for entry in self._api.list_repo_tree(place.repository, place.path or None, **where):
                if isinstance(entry, hf.hf_api.RepoFile) and entry.path != place.path:
                    name = entry.path[len(place.path) :].lstrip("/")
                    files[name] = entry.size, version_of(entry.blob_id)
            return files
        if files:
            raise self._not_the_hub()
        return {}

    def stat(self, url: str) -> SizeAndVersion:
        folder, _, name = url.rpartition("/")
        if facts := self.list(folder, deep=False).get(name):
            return facts
        raise missing(url)

    def get(self, wanted: Object, start: int, stop: int) -> Iterator[bytes]:
        place = HubPath.parse(wanted.url)
        if (data := _downloads.read(place, wanted.size, start, stop)) is not None:
            return iter([data])
        if hf.constants.HF_HUB_OFFLINE:
            raise offline(place)

        def ask(url: str) -> Any:
            return self._send("GET", url, range_of(wanted, start, stop))

        known = self._addresses.get(wanted.url) or self._resolve(wanted, None)
        if not (answer := get_at(known, ask)):
            answer = ask(self._resolve(wanted, known)[0])
            if answer.status >= 300 and answer.status != 416:
                finish(answer)  # the Hub granted access, so retry
                raise Unavailable(status_of(answer))
        return parts_of(answer, wanted, start, stop)

    def _resolve(self, wanted: Object, refused: Address | None) -> Address:
        """Get a file's download address. It is cached, since the Hub limits these requests.

        The request has no Range header, or the address might be signed for that range alone.
        """
        place = HubPath.parse(wanted.url)

        def ask() -> Address:
            where = {"repo_type": "dataset", "revision": place.revision, "endpoint": self._endpoint}
            url = hf.hf_hub_url(place.repository, place.path, **where)
            with self._asking(place):
                found = hf.get_hf_file_metadata(url, token=False, endpoint=self._endpoint)
            return urljoin(url, found.location), time.time()

        key = key_of("address", self._endpoint, wanted.url)
        address: Address = tuple(wanted.cache.note(key, ask, lambda old: tuple(old) != refused))
        if len(self._addresses) > MOST_ADDRESSES:
            self._addresses.clear()
        self._addresses[wanted.url] = address
        return address

    def _info(self, place: HubPath, field: str) -> Any:
        """Get one field of the Hub's information about a revision."""
        route = f"api/datasets/{place.repository}/revision/{quote(place.revision, safe='')}"
        with self._asking(place):
            answer = hf.get_session().get(f"{self._endpoint}/{route}?expand=sha&expand={field}")
            if "sha" not in (facts := answer.json()):
                raise self._not_the_hub()
            return facts.get(field)

    def _send(self, method: str, url: str, headers: Mapping[str, str], follow: bool = True) -> Any:
        """Send a request. Look up the token each time, since a login may renew it."""
        own = {}
        if origin_of(url) == origin_of(self._endpoint):
            token = options_of(self._options).get("token")
            if token is True or (token is None and not hf.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
                # Use an empty context, so that `get_token` does not send through our client.
                token = Context().run(hf.get_token)
            own = {"authorization": f"Bearer {token}"} if token else {}
            own |= self._client.headers
        return self._client.send(method, url, {**headers, **own}, follow=lambda _: follow)

    @contextlib.contextmanager
    def _asking(self, place: HubPath) -> Iterator[None]:
        """Send the library's requests in this block through our client, and convert its errors."""
        if hf.constants.HF_HUB_OFFLINE:
            raise offline(place)

        def carry(request: Any) -> Any:
            def attempt() -> tuple[Any, bytes]:
                answer = self._send(request.method, str(request.url), {}, follow=False)
                return answer, body_of(answer)

            answer, body = retried(attempt, str(place), self._options)
            _check(answer, place)
            return _httpx.Response(
                answer.status, headers=list(answer.headers.items()), content=body
            )

        token = _carrier.set(carry)
        try:
            yield
        except hf.errors.HFValidationError as error:
            raise UsageError(f"{place} is not the address of a dataset: {error}") from None
        except (ValueError, LookupError, TypeError, _httpx.HTTPError) as error:
            raise (error if isinstance(error, PipeError) else self._not_the_hub()) from None
        finally:
            _carrier.reset(token)

    def _not_the_hub(self) -> PipeError:
        return PipeError(
            f"{redact(self._endpoint)} does not answer as the Hub does. Check HF_ENDPOINT."
        )


def _check(answer: Any, place: HubPath) -> None:
    code = answer.headers.get("X-Error-Code")
    if code == "RevisionNotFound":
        raise UsageError(
            f"{place.repository} has no revision {place.revision!r} on the Hub. Give a branch, "
            "a tag or a commit, and write a slash in a branch's name as %2F."
        )
    if answer.status == 404 and place.path and code != "RepoNotFound":
        raise missing(str(place))
    if answer.status in (401, 403, 404):
        raise RefusedError(
            f"{place}: the Hub refused access ({status_of(answer)}). Check the name. For a private "
            "or gated dataset, set HF_TOKEN or run `hf auth login`, and accept the dataset's terms."
        )
    if answer.status >= 400:
        raise PipeError(f"{place}: the request failed ({status_of(answer)}). Check HF_ENDPOINT.")
