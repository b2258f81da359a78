"""The choice of a login. A real request that missed it would ask the machine's metadata server."""

import os

from shardpipes.storage.remote import clouds


def test_az_login_counts_when_nothing_else_is_given(monkeypatch, tmp_path):
    (tmp_path / "az").touch(0o755)
    (tmp_path / "azureProfile.json").write_text('{"subscriptions": [{"id": "1"}]}')
    for name in [name for name in os.environ if name.startswith(("AZURE_", "IDENTITY_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("AZURE_CONFIG_DIR", str(tmp_path))
    assert clouds.resolved("az://c", {"account_name": "me"})["use_azure_cli"]
    assert "use_azure_cli" not in clouds.resolved("az://c", {"sas_key": "sig=1"})
