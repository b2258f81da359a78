"""Another library's client, to fill and inspect a bucket on loopback."""

from support.servers import S3_KEYS


def s3_client(url):
    from botocore.config import Config
    from botocore.session import Session

    config = Config(proxies={}, request_checksum_calculation="when_required")
    keys = {f"aws_{name}": value for name, value in S3_KEYS.items()}
    return Session().create_client("s3", "us-east-1", endpoint_url=url, config=config, **keys)
