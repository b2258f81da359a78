"""Finds Google and Azure credentials that obstore misses. Only the fetcher process imports this."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from ..._util.validate import import_optional
from .objects import is_on

_GOOGLE_KINDS = ("service_account", "authorized_user")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_GOOGLE_OWN = re.compile("service_account|bearer_token|credential_provider", re.IGNORECASE)
_AZURE_OWN = re.compile(r"key|token|sas|client|msi|identity|credential|emulator|signature|cli\b")
_AZURE_PARTS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
    "UseDevelopmentStorage": "use_emulator",
}


def resolved(root: str, options: dict[str, Any]) -> dict[str, Any]:
    """Complete the options for obstore with the credentials that it would not find itself."""
    return _google(options) if root.startswith("gs:") else _azure(options)


def _google(options: dict[str, Any]) -> dict[str, Any]:
    """Use google-auth for kinds of credentials that obstore cannot read, such as federated ones."""
    named = next((key for key in options if key.lower().endswith("application_credentials")), "")
    default = "~/.config/gcloud/application_default_credentials.json"
    file = options.get(named) or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default
    try:
        if (stored := json.loads(Path(file).expanduser().read_bytes()))["type"] in _GOOGLE_KINDS:
            return options
    except (OSError, ValueError, LookupError):
        return options
    if any(map(_GOOGLE_OWN.search, options)):
        return options
    # Given a provider, obstore does not read the credentials file.
    if is_on(options.get("skip_signature")):
        return {**options, "credential_provider": lambda: {"token": "", "expires_at": None}}
    purpose = f"Logging in with {file}"
    auth = import_optional("google.auth", "gcs", purpose)
    provider = import_optional("obstore.auth.google", "gcs", purpose).GoogleCredentialProvider
    # Given scopes, this would also look up the project, which nothing here needs.
    credentials, _ = auth.load_credentials_from_dict(stored)
    if hasattr(credentials, "with_scopes"):  # a workforce login has its scopes already
        credentials = credentials.with_scopes([_GOOGLE_SCOPE])
    return {**options, "credential_provider": provider(credentials)}


def _azure(options: dict[str, Any]) -> dict[str, Any]:
    """If no credentials are given, use a connection string, or else the login of `az login`."""
    options = dict(options)
    given = [*options, *(n for n in os.environ if n.startswith(("AZURE_", "IDENTITY_")))]
    text = options.pop("connection_string", None)
    if not text and any(_AZURE_OWN.search(name.lower()) for name in given):
        return options
    if text := text or os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        parts = dict(part.strip().partition("=")[::2] for part in text.split(";"))
        if parts.get("EndpointSuffix") and "AccountName" in parts:
            scheme = parts.get("DefaultEndpointsProtocol", "https")
            host = f"{parts['AccountName']}.blob.{parts['EndpointSuffix']}"
            parts.setdefault("BlobEndpoint", f"{scheme}://{host}")
        elif named := re.match(r"https://(\w+)\.blob\.", parts.get("BlobEndpoint", "")):
            parts.setdefault("AccountName", named[1])
        return {_AZURE_PARTS[n]: parts[n] for n in parts.keys() & _AZURE_PARTS} | options
    login = Path(os.environ.get("AZURE_CONFIG_DIR", "~/.azure"), "azureProfile.json").expanduser()
    if shutil.which("az") and login.exists() and b'"id"' in login.read_bytes():
        options["use_azure_cli"] = True
    return options
