"""Where a bucket is and who asks for it, in AWS's order: options, variables, then botocore's rest.

botocore's session is slow to start, so it is asked only for what is still open.
Only the fetcher process imports this.
"""

import functools
import hashlib
import inspect
import os
import threading
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..._util.validate import import_optional
from ...errors import UsageError
from ..names import is_web
from .objects import RefusedError, is_on
from .retry import Unavailable

_ALIASES = {
    "token": "session_token",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "default_region": "region",
}
KEYS = ("access_key_id", "secret_access_key", "session_token")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
_EARLY = 300  # seconds before its expiry at which a credential is renewed
EMPTY = hashlib.sha256().hexdigest()


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None


def canonical(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options under one name each, as obstore knows several."""
    names = {name: name.lower().removeprefix("aws_") for name in sorted(options)}
    return {_ALIASES.get(plain, plain): options[name] for name, plain in names.items()}


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


class Account:
    """What `canonical` options and the environment say about one bucket."""

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self._bucket, self._options = bucket, options
        files = (
            os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        )
        self._has_files = any(os.path.exists(os.path.expanduser(file)) for file in files)
        self._lock = threading.Lock()
        self._last_keys: Keys | None = None
        self.region: str = (
            options.get("region")
            or _variable(*_REGIONS)
            or canonical(getattr(options.get("credential_provider"), "config", {})).get("region")
            or self._from_profile("region")
            or "us-east-1"
        )
        self.ca_file = _variable("AWS_CA_BUNDLE") or self._from_profile("ca_bundle")

    def flag(self, name: str) -> bool:
        return is_on(self._options.get(name, os.environ.get(f"AWS_{name.upper()}")))

    def address(self, region: str) -> str:
        """The URL to which a slash and a key are added."""
        ignored = is_on(os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"))
        endpoint = self._options.get("endpoint") or (None if ignored else _variable(*_ENDPOINTS))
        if endpoint and not is_web(endpoint):
            raise UsageError(
                f"the endpoint of s3://{self._bucket} must start with https:// or http://"
            )
        if endpoint and self.flag("virtual_hosted_style_request"):  # it holds the bucket's name
            return str(endpoint).rstrip("/")
        if endpoint and not self._has_files:
            return f"{endpoint.rstrip('/')}/{self._bucket}"
        unsigned = _botocore("").UNSIGNED
        config = _botocore(".config").Config(signature_version=unsigned)
        client = self._session.create_client("s3", region, endpoint_url=endpoint, config=config)
        # Answering this event takes the place of the request.
        client.meta.events.register(
            "before-call.s3.HeadBucket",
            lambda params, **_: (SimpleNamespace(status_code=200), {"url": params["url"]}),
        )
        return str(client.head_bucket(Bucket=self._bucket)["url"]).rstrip("/")

    def keys(self) -> Keys | None:
        """The credentials for the next request, all three from one source. None to go unsigned."""
        with self._lock:
            try:
                keys: Keys | None = self._source()
                self._last_keys = keys
            except (UsageError, RefusedError):
                raise
            except Exception as error:
                cause = f"no credentials: {type(error).__name__}: {error!s:.200}"
                if self._last_keys or "Connect" in cause:  # their server has outages too
                    raise Unavailable(cause, absent=not self._last_keys) from None
                raise RefusedError(f"s3://{self._bucket}: {cause}. Log in again.") from None
        return keys

    @functools.cached_property
    def _source(self) -> Callable[[], Any]:
        options = self._options
        named = options.keys() & {*KEYS, "credential_provider"}
        if is_on(options.get("skip_signature")) or (not named and self.flag("skip_signature")):
            return lambda: None
        if provider := options.get("credential_provider"):
            return _renewing(provider)
        variables = [_variable(f"AWS_{name.upper()}") for name in KEYS]
        if named or variables[0]:
            access, secret, token = map(options.get, KEYS) if named else variables
            if named == {"access_key_id"} and variables[0] in (None, access):
                _, secret, token = variables  # they can only be this key's
            if not (access and secret):
                raise UsageError(
                    f"s3://{self._bucket}: {'storage_options' if named else 'the environment'} "
                    "holds only part of the credentials. Give access_key_id, secret_access_key and "
                    "any session_token in one place."
                )
            return lambda: Keys(access, secret, token or None)
        if credentials := self._session.get_credentials():
            return lambda: Keys(*credentials.get_frozen_credentials()[:3])
        raise UsageError(
            f"s3://{self._bucket}: no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or for a public bucket pass "
            "storage_options={'skip_signature': True}."
        )

    def _from_profile(self, name: str) -> Any:
        return self._session.get_config_variable(name) if self._has_files else None

    @functools.cached_property
    def _session(self) -> Any:
        return _botocore(".session").Session()


@functools.cache
def _botocore(module: str) -> Any:
    return import_optional(f"botocore{module}", "remote", "Reading from S3")


def _renewing(provider: Callable[[], Any]) -> Callable[[], Keys]:
    """The keys of a `credential_provider` as obstore defines it, kept until they expire."""
    held: dict[str, Any] = {}

    def keys() -> Keys:
        nonlocal held
        expiry = held.get("expires_at")
        if not held or (expiry and expiry.timestamp() < time.time() + _EARLY):
            answer = provider()
            if inspect.iscoroutine(answer):
                import asyncio

                answer = asyncio.run(answer)
            held = answer
        return Keys(held["access_key_id"], held["secret_access_key"], held.get("token"))

    return keys


def signed(
    keys: Keys, region: str, method: str, url: str, headers: Mapping[str, str], digest: str
) -> dict[str, str]:
    """Lower-case `headers` with a signature. `digest` is the SHA-256 of the body."""
    covered = {name: value for name, value in headers.items() if name.startswith("x-amz-")}
    covered["host"] = url.split("/")[2]
    request = _botocore(".awsrequest").AWSRequest(method, url, covered)
    signer = _botocore(".auth").S3SigV4Auth(keys, "s3", region)
    signer.payload = lambda _: digest  # or each try would read the body once more
    signer.add_auth(request)
    return {**headers, **{name.lower(): value for name, value in request.headers.items()}}
