"""Builds a botocore client from `storage_options`. Only the fetcher process imports this."""

import base64
import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from ..._util.validate import import_optional
from ..._util.wording import option
from ...errors import UsageError
from ..names import is_web
from .objects import is_on

botocore = import_optional("botocore", "remote", "Reading from S3")
for _module in ("config", "credentials", "session"):
    import_optional(f"botocore.{_module}", "remote", "Reading from S3")

_ALIASES = {
    "token": "session_token",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "default_region": "region",
}
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_OPTIONS = re.compile(  # obstore's options; those on the last line are ignored here
    "access_key_id|secret_access_key|session_token|credential_provider|skip_signature|endpoint"
    "|region|request_payer|unsigned_payload|virtual_hosted_style_request|conditional_put"
    "|server_side_encryption|sse_(kms_key_id|bucket_key_enabled|customer_key_base64)"
    "|web_identity_token_file|role_(arn|session_name)|sts_endpoint|metadata_endpoint"
    "|container_(credentials_(relative|full)_uri|authorization_token_file)|checksum_algorithm"
    "|client_options|retry_config|check_versions"
    r"|allow_http|bucket(_name)?|copy_if_not_exists|disable_\w+|imdsv1_fallback|s3_express"
)
_EARLY, _LATEST = 300, 10  # seconds before expiry when renewal is first tried, and required
_NEVER = "9999-01-01T00:00:00Z"


class Account:
    """The settings for one bucket, from the options and then from the environment."""

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self.bucket, self.options = bucket, dict[str, Any]()
        for name, value in sorted(options.items()):
            plain = name.lower().removeprefix("aws_")
            if not _OPTIONS.fullmatch(plain := _ALIASES.get(plain, plain)):
                raise UsageError(
                    f"{option('storage_options')} for S3 has no {name!r}. See docs/storage.md."
                )
            self.options[plain] = value
        self.session = botocore.session.Session()
        self.endpoint = self.options.get("endpoint")
        if self.endpoint and not is_web(self.endpoint):
            raise UsageError(f"the endpoint of s3://{bucket} must start with https:// or http://")
        provider = getattr(self.options.get("credential_provider"), "config", {})
        self.region = (
            self.setting("region")
            or os.environ.get("AWS_DEFAULT_REGION")
            or provider.get("region")
            or self.session.get_config_variable("region")
            or "us-east-1"
        )
        bundle = self.session.get_config_variable("ca_bundle")
        self.ca_file = bundle or os.environ.get("REQUESTS_CA_BUNDLE")

    def setting(self, name: str) -> Any:
        return self.options.get(name, os.environ.get(f"AWS_{name.upper()}"))

    def credentials(self) -> Any:
        """Get botocore's credentials, all parts from one source. None means unsigned requests."""
        options = self.options
        named = options.keys() & {*_KEYS, "credential_provider"}
        if is_on(options.get("skip_signature") if named else self.setting("skip_signature")):
            return None
        if load := self._source():
            source = SimpleNamespace(METHOD="storage_options", load=load)
            resolver = botocore.credentials.CredentialResolver([source])
            self.session.register_component("credential_provider", resolver)
        if address := options.get("metadata_endpoint"):
            self.session.set_config_variable("ec2_metadata_service_endpoint", address)
        if "AWS_METADATA_SERVICE_NUM_ATTEMPTS" not in os.environ:  # that service throttles
            self.session.set_config_variable("metadata_service_num_attempts", 3)
        try:
            found = self.session.get_credentials()
        except botocore.exceptions.PartialCredentialsError:
            raise self._only_part("the environment or profile") from None
        if found is None:
            raise UsageError(
                f"s3://{self.bucket}: no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or for a public bucket pass "
                f"{option('storage_options', {'skip_signature': True})}."
            )
        return found

    def _source(self) -> Callable[[], Any] | None:
        """Return a function that loads the credentials named in the options, if there are any."""
        options, kinds = self.options, botocore.credentials
        if provider := options.get("credential_provider"):
            return lambda: _renewing(provider)
        if named := options.keys() & _KEYS:
            access, secret, token = map(options.get, _KEYS)
            variables = [os.environ.get(f"AWS_{name.upper()}") or None for name in _KEYS]
            if named == {"access_key_id"} and variables[0] in (None, access):
                _, secret, token = variables  # the environment's secret must belong to this key
            if not (access and secret):
                raise self._only_part("storage_options")
            return lambda: kinds.Credentials(access, secret, token or None)
        if "web_identity_token_file" in options:
            names = ("web_identity_token_file", "role_arn", "role_session_name")
            profiles = {"profiles": {"": {name: self.setting(name) for name in names}}}
            where = {"region_name": self.region, "endpoint_url": options.get("sts_endpoint")}
            connect = functools.partial(self.session.create_client, **where)
            role = kinds.AssumeRoleWithWebIdentityProvider(
                lambda: profiles, connect, "", None, True
            )
            return role.load  # type: ignore[no-any-return]
        given = {f"AWS_{n.upper()}": v for n, v in options.items() if n.startswith("container_")}
        return kinds.ContainerProvider({**os.environ, **given}).load if given else None

    def _only_part(self, place: str) -> UsageError:
        return UsageError(
            f"s3://{self.bucket}: {place} holds only part of the credentials. Give access_key_id, "
            "secret_access_key and any session_token in one place."
        )

    def client(self, signed: bool) -> Any:
        """Make a client that does not retry, and adds no checksums that other stores may reject."""
        s3: dict[str, Any] = {"addressing_style": "path"} if self.endpoint else {}
        if is_on(self.setting("unsigned_payload")):
            s3["payload_signing_enabled"] = False
        config = botocore.config.Config(
            signature_version=None if signed else botocore.UNSIGNED,
            retries={"mode": "standard", "total_max_attempts": 1},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3=s3,
        )
        return self.session.create_client(
            "s3", self.region, endpoint_url=self.endpoint, config=config
        )

    def arguments(self, operation: str) -> dict[str, Any]:
        """Return the arguments that the options add to one of the client's methods."""
        found: dict[str, Any] = {"Bucket": self.bucket}
        if is_on(payer := self.setting("request_payer")) or str(payer).lower() == "requester":
            found["RequestPayer"] = "requester"
        if (encryption := self.setting("server_side_encryption")) == "sse-c":
            if operation in ("head_object", "get_object", "put_object"):
                key = base64.b64decode(self.setting("sse_customer_key_base64") or "")
                found |= {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}
        elif encryption and operation == "put_object":
            found["ServerSideEncryption"] = encryption
            if key := self.setting("sse_kms_key_id"):
                found["SSEKMSKeyId"] = key
            if (enabled := self.setting("sse_bucket_key_enabled")) is not None:
                found["BucketKeyEnabled"] = is_on(enabled)
        return found


def _renewing(provider: Callable[[], Any]) -> Any:
    """Wrap an obstore-style `credential_provider` as refreshable botocore credentials."""

    def ask() -> dict[str, Any]:
        if inspect.iscoroutine(keys := provider()):
            import asyncio  # it is slow to import

            keys = asyncio.run(keys)
        expiry = keys.get("expires_at")
        return {
            "access_key": keys["access_key_id"],
            "secret_key": keys["secret_access_key"],
            "token": keys.get("token"),
            "expiry_time": expiry.astimezone().isoformat() if expiry else _NEVER,
        }

    create = botocore.credentials.RefreshableCredentials.create_from_metadata
    return create(ask(), ask, "credential_provider", _EARLY, _LATEST)
