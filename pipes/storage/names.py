"""Paths, URLs and the names inside them."""

import os
import re
from urllib.parse import quote, unquote, urlsplit

from ..errors import DataError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_WEB_URL = re.compile(r"(https?://)(?:[^/?#\s]*@)?([^?#\s]*)(?:[?#][^\s'\"]*)?", re.IGNORECASE)
_LOGIN = re.compile(r"://[^/:@\s]*:[^/@\s]*@")
COMMAND = "pipe:"
SIGNATURE = re.compile(
    r"(x-amz-.*|x-goog-.*|.*signature|.*token|.*accesskeyid|googleaccessid|expires|policy"
    r"|key-pair-id|sig|s[etpvr]|sk..?.?)=",
    re.IGNORECASE,
)
"""Matches a query parameter that changes each time a URL is signed."""
SECRET_NAME = re.compile("key|token|secret|passw|sas|auth|connection_string|service_account", re.I)
_WORD = re.compile(r"""(?:[^\s'"|;&]|'[^']*'?|"[^"]*"?)+|[|;&]+""")
_FLAG = re.compile(r"-[A-Za-z]{0,4}|--[a-z-]+")
_PROGRAM = re.compile(r"[\w./-]+|[|;&]+")
_SUBCOMMAND = re.compile(r"[a-z][a-z0-9]{1,9}")
_FILE = re.compile(r"""[^:=]*\.(tar|tgz|gz|bz2|xz|zstd?|jsonl?)['"]?|['"]?\w+://[^\s@]*""")


def is_url(location: str) -> bool:
    """Tell whether `location` is on remote storage."""
    return bool(_URL.match(location)) and not location.startswith("file://")


def is_web(url: str) -> bool:
    """Whether `url` is http(s), so percent-encoded with an optional query. Bucket keys are not."""
    return url[:8].lower().startswith(("http://", "https://"))


def is_hub(url: str) -> bool:
    return url.startswith("hf://")


def origin_of(url: str) -> str:
    """Return the scheme and the server or bucket of `url`, without a login."""
    scheme, _, rest = url.partition("://")
    server = rest.partition("/")[0].partition("?")[0].partition("#")[0]
    return f"{scheme}://{server.rpartition('@')[2]}".lower()


def redact(text: str) -> str:
    """Remove logins, queries and a command's secret arguments, so that `text` can be shown."""
    text = without_queries(text)
    return _redact_command(text) if text.startswith(COMMAND) else _LOGIN.sub("://", text)


def without_queries(text: str) -> str:
    """Remove the logins and queries from the web URLs in `text`."""
    return _WEB_URL.sub(r"\1\2", text)


def _redact_command(text: str) -> str:
    """Hide every word that may be a secret: all but programs, subcommands, flags and data names."""
    words: list[str] = []
    place = 0  # the word's index in its command; a flag adds 3
    for word in _WORD.findall(text.removeprefix(COMMAND)):
        is_end, is_flag = word[0] in "|;&", word[0] == "-"
        plain = _FLAG if is_flag else _PROGRAM if is_end or not place else _SUBCOMMAND
        shown = (is_end or is_flag or place < 3) and plain.fullmatch(word)
        words.append(word if shown or _FILE.fullmatch(word) else "***")
        place = 0 if is_end else place + (3 if is_flag else bool(shown or place))
    return COMMAND + " ".join(words)


def holds_secret(address: str) -> bool:
    """Whether a URL has a login or is signed, or a command has arguments that are not shown."""
    if address.startswith(COMMAND):
        return redact(address).split() != address.split()
    base, _, query = address.partition("?")
    names = (part.partition("=")[0] for part in query.split("&") if part)
    signed = any(SIGNATURE.match(f"{name}=") or SECRET_NAME.search(name) for name in names)
    return is_web(address) and (signed or "@" in base.split("/")[2])


def split_url(url: str) -> tuple[str, str]:
    """Split a URL into its folder's URL, which keeps any query, and the unquoted name."""
    base, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    scheme, _, rest = base.partition("://")
    folder, _, name = rest.rpartition("/") if "/" in rest else (rest, "", "")
    return f"{scheme}://{folder}{mark}{query}", unquote(name) if is_web(url) else name


def join_url(folder: str, name: str) -> str:
    if not is_web(folder):
        return f"{folder.rstrip('/')}/{name}"
    base, mark, query = folder.partition("?")
    return f"{base.rstrip('/')}/{quote(name)}{mark}{query}"


def local_path(location: str | os.PathLike[str]) -> str:
    """Make a path absolute, so that it stays valid if the working directory changes."""
    path = os.fspath(location)
    if path.startswith("file://"):
        path = unquote(urlsplit(path).path)
    path = os.path.expanduser(path)
    # After a symlink, ".." leads to the parent of its target, which only the disk knows.
    head, dots, tail = path.rpartition("../")
    if dots and (not head or head.endswith("/")):
        path = os.path.join(os.path.realpath(head + dots), tail.lstrip("/"))
    return os.path.abspath(path)


def check_name(name: object, holder: str) -> str:
    """Check that `name`, which was read from `holder`, cannot escape its folder."""
    if isinstance(name, str) and len(name) < 1024 and not re.search("[\0-\x1f\ud800-\udfff]", name):
        parts = [part for part in re.split(r"[/\\]", name) if part != "."]
        if parts and not {"", ".."} & set(parts):
            return "/".join(part for part in name.split("/") if part != ".")
    raise DataError(
        f"{holder} names the file {name!r:.200}, which is not a path inside its own folder. "
        "It is damaged or hostile; restore it from a trusted copy."
    )
