"""A Hugging Face Hub on loopback, after its documented API, for tests and benchmarks."""

import contextlib
import hashlib
import json
import re
import time
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from .servers import FileHandler, file_server

TOKEN = "hf_dummy"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)/(revision|tree)/([^/]+)(?:/([^/]+))?")
_FILE = re.compile(
    r"/(?:datasets/([^/]+/[^/]+)/resolve|api/resolve-cache/datasets/([^/]+/[^/]+))/([^/]+)/(.+)"
)


class Hub:
    """`api` answers as huggingface.co does, and sends large files on to the second host `cdn`.

    Repositories need `token`, unless it is None. Listings have `page` entries a page. Files under
    `small` bytes come from `api` itself, after a relative redirect. `limit` is how many files may
    be resolved in how many seconds.
    """

    def __init__(self):
        self.api, self.cdn = file_server("/", _Api), file_server("/", _Cdn)
        self.api.hub = self.cdn.hub = self
        self.url, self.token, self.page, self.small, self.limit = self.api.url, TOKEN, 1000, 0, None
        self.refs, self.commits, self.blobs = {}, {}, {}
        self.signing_key, self.window, self.throttled = 0, (0.0, 0), 0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.api)
            stack.enter_context(self.cdn)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def push(self, repository, folder, ref="main", card=None):
        """Commit the files of `folder`, which must stay as they are. Return the commit."""
        files, oids = {}, {}
        for file in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
            if (inode := file.stat().st_ino) not in oids:
                oids[inode] = hashlib.sha1(file.read_bytes()).hexdigest()
            self.blobs[oids[inode]] = file
            files[str(file.relative_to(folder))] = oids[inode]
        commit = hashlib.sha1(json.dumps([files, card]).encode()).hexdigest()
        self.commits[commit] = files, card
        self.refs.setdefault(repository, {}).update({ref: commit, commit: commit})
        return commit

    def expire(self):
        """Make every signed address that was handed out so far invalid."""
        self.signing_key += 1

    def resolved(self):
        return [request for request in self.api.log if "/resolve/" in request.path]


def _json(value, **headers):
    body = json.dumps(value).encode()
    return 200, {"Content-Length": str(len(body)), **headers}, body


def _empty(status, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, {"Content-Length": "0", **named}, b""


class _Api(FileHandler):
    def answer(self, path, sent):
        hub, url = self.server.hub, urlsplit(self.path)
        api, file = _API.fullmatch(url.path), _FILE.fullmatch(url.path)
        if not (api or file):
            return _empty(404)
        repository = api[1] if api else file[1] or file[2]
        allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if repository not in hub.refs or not allowed:
            return _empty(404 if allowed else 401, X_Error_Code="RepoNotFound")
        revision, name = (unquote(part or "") for part in (api or file).group(3, 4))
        if (commit := hub.refs[repository].get(revision)) is None:
            return _empty(404, X_Error_Code="RevisionNotFound")
        files, card = hub.commits[commit]
        if api and api[2] == "revision":
            return _json({"id": repository, "sha": commit, **({"cardData": card} if card else {})})
        if api:
            return self.tree(files, name, url)
        if name not in files:
            return _empty(404, X_Error_Code="EntryNotFound")
        if file[2]:
            status, headers, body = self.answer_with(hub.blobs[files[name]])
            return status, {**headers, "X-Repo-Commit": commit, "ETag": f'"{files[name]}"'}, body
        return self.throttle() or self.resolve(repository, commit, name, files[name])

    def tree(self, files, folder, url):
        hub, query = self.server.hub, parse_qs(url.query)
        prefix, entries = f"{folder}/" * bool(folder), {}
        for name, oid in files.items():
            if name.startswith(prefix):
                head, deeper, _ = name[len(prefix) :].partition("/")
                if deeper:
                    entries[prefix + head] = {"type": "directory", "oid": "0" * 40, "size": 0}
                if not deeper or query.get("recursive", [""])[0].lower() == "true":
                    size = hub.blobs[oid].stat().st_size
                    entries[name] = {"type": "file", "oid": oid, "size": size}
        if not entries:
            return _empty(404, X_Error_Code="EntryNotFound")
        start = int(query.get("cursor", [0])[0])
        page = [{"path": name, **entry} for name, entry in entries.items()][start:][: hub.page]
        following = f"{hub.url}{self.path.partition('&cursor')[0]}&cursor={start + hub.page}"
        more = start + hub.page < len(entries)
        return _json(page, **({"Link": f'<{following}>; rel="next"'} if more else {}))

    def throttle(self):
        hub, now = self.server.hub, time.monotonic()
        if hub.limit:
            (most, seconds), (end, count) = hub.limit, hub.window
            end, count = hub.window = (end, count + 1) if now < end else (now + seconds, 1)
            if count > most:
                hub.throttled += 1
                return _empty(429, RateLimit=f'"resolvers";r=0;t={int(end - now) + 1}')
        return None

    def resolve(self, repository, commit, name, oid):
        hub = self.server.hub
        size = hub.blobs[oid].stat().st_size
        if size < hub.small:
            place = f"/api/resolve-cache/datasets/{repository}/{commit}/{quote(name)}"
            return _empty(307, Location=place, X_Repo_Commit=commit)
        place = f"{hub.cdn.url}/xet-bridge/{oid}?Signature={hub.signing_key}%2Fhush%3D"
        facts = {"X_Repo_Commit": commit, "X_Linked_Size": str(size), "X_Linked_Etag": f'"{oid}"'}
        return _empty(302, Location=place, **facts)


class _Cdn(FileHandler):
    def answer(self, path, sent):
        hub = self.server.hub
        if self.command != "GET" or not self.path.endswith(f"={hub.signing_key}%2Fhush%3D"):
            return _empty(403)
        return self.answer_with(hub.blobs[path.rpartition("/")[2]])
