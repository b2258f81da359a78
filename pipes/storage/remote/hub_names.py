"""The parts of an `hf://` address."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from ...errors import UsageError

_ADDRESS = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class HubPath:
    repository: str
    revision: str
    path: str

    @staticmethod
    def parse(url: str) -> "HubPath":
        if not (match := _ADDRESS.fullmatch(url)):
            raise UsageError(
                f"{url} is not the address of a dataset on the Hub. Write it as "
                "hf://datasets/OWNER/NAME[@REVISION][/PATH], or end it in ?split=NAME&config=NAME."
            )
        return HubPath(match[1], unquote(match[2] or "main"), (match[3] or "").strip("/"))

    @property
    def pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision))

    def __str__(self) -> str:
        root = f"hf://datasets/{self.repository}@{quote(self.revision, safe='')}"
        return f"{root}/{self.path}" if self.path else root
