"""The JSON documents of the paged format, as docs/contributing/file-formats.md gives them."""

import json

import xxhash

MAGIC = b"\x89PAGES\r\n"


def seal(role, content):
    """A footer, manifest or plan whose checksum is in order, whatever it holds."""
    document = {"format": f"shardpipes-{role}", "version": 1, **content}
    rest = json.dumps(document, separators=(",", ":"))[1:].encode() + b"\n"
    return b'{"checksum":"%016x",\n' % xxhash.xxh3_64_intdigest(rest) + rest
