"""A bucket's endpoint, region and credentials, from its service's usual environment.

obstore reads only variables and the cloud's metadata. For S3, botocore adds ~/.aws with its profiles.
"""

import logging
import os
import re
from datetime import datetime, timedelta, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

import botocore.config
import botocore.session
from obstore.store import AzureStore, GCSStore, S3Store

from paddle_ucx.storage.failures import StoreError
from paddle_ucx.storage.urls import SERVICES

Client = S3Store | GCSStore | AzureStore

_PREFIXES = {"s3": "AWS", "gcs": "GOOGLE", "azure": "AZURE"}
_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
)
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[\w./-]*)?", re.ASCII)
_ENDPOINT_VARIABLES = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
# botocore renews credentials at least 10 minutes before they expire, and obstore asks again 5 minutes before.
_ASK_AGAIN = timedelta(minutes=9)

# At DEBUG, botocore logs signed headers and the replies that hold credentials.
if not logging.getLogger("botocore").level:
    logging.getLogger("botocore").setLevel(logging.WARNING)


class Settings:
    """The environment as one connection has read it."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme, self._bucket = scheme, bucket

    def client(self, options: Any, retries: Any, deletes_in_bulk: bool = False) -> Client:
        service = SERVICES[self._scheme]
        # With any options of ours, obstore reads none from the environment.
        variables = {name: f"{_PREFIXES[service]}_{name.upper()}" for name in _CLIENT_OPTIONS}
        options = {name: os.environ[key] for name, key in variables.items() if os.environ.get(key)} | options
        shared = {"client_options": options, "retry_config": retries}
        if service == "gcs":
            return GCSStore(self._bucket, **shared)
        if service == "azure":
            return AzureStore.from_url(f"{self._scheme}://{self._bucket}", **shared)
        if bundle := self._session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(bundle).read_bytes()
        if endpoint := self._endpoint:
            options["allow_http"] = endpoint.startswith("http://")
            has_bucket = self._is_virtual_hosted and f"://{self._bucket}." not in endpoint
            shared["endpoint"] = endpoint.replace("://", f"://{self._bucket}.", 1) if has_bucket else endpoint
            shared["aws_endpoint_url_s3"] = shared["endpoint"]
        if not deletes_in_bulk:  # not every store can
            shared["disable_bulk_delete"] = True
        if self._is_virtual_hosted:
            shared["virtual_hosted_style_request"] = True
        return S3Store(self._bucket, region=self._region, **self._keys(), **shared)

    def botocore_client(self, timeout: float) -> Any:
        """For the calls that obstore lacks."""
        config = botocore.config.Config(
            read_timeout=timeout,
            retries={"total_max_attempts": 1},
            s3={"addressing_style": "virtual" if self._is_virtual_hosted else "path"},
        )
        endpoint = self._endpoint
        if endpoint and self._is_virtual_hosted:
            endpoint = endpoint.replace(f"://{self._bucket}.", "://", 1)
        return self._session.create_client("s3", self._region, endpoint_url=endpoint, config=config)

    @cached_property
    def _session(self) -> Any:
        session = botocore.session.Session()
        # All ranks of a host ask its metadata service at once, and botocore would try only once.
        attempts = session.get_config_variable("metadata_service_num_attempts")
        session.set_config_variable("metadata_service_num_attempts", max(attempts, 3))
        return session

    @cached_property
    def _region(self) -> str:
        return os.environ.get("AWS_REGION") or self._session.get_config_variable("region") or "us-east-1"

    @cached_property
    def _endpoint(self) -> str | None:
        profile = self._session.get_scoped_config()
        services = self._session.full_config.get("services", {}).get(profile.get("services"), {})
        named = [*map(os.environ.get, _ENDPOINT_VARIABLES)]
        named += [services.get("s3", {}).get("endpoint_url"), profile.get("endpoint_url")]
        endpoint: str | None = next(filter(None, named), None)
        if not endpoint and self._scheme == "bos":  # or its requests would go to Amazon
            raise StoreError(
                "no endpoint is set for BOS",
                "Set AWS_ENDPOINT_URL to your region's S3-compatible endpoint, and AWS_REGION",
            )
        if endpoint and not _ENDPOINT.fullmatch(endpoint):
            raise StoreError(
                "the store's endpoint is no URL, or has a user or a query",
                "Give it as https://host or http://host:port",
            )
        return endpoint

    @cached_property
    def _is_virtual_hosted(self) -> bool:
        style = self._session.get_scoped_config().get("s3", {}).get("addressing_style")
        return _is_set("AWS_VIRTUAL_HOSTED_STYLE_REQUEST") or style == "virtual"

    def _keys(self) -> dict[str, Any]:
        if _is_set("AWS_SKIP_SIGNATURE"):
            return {}
        if (credentials := self._session.get_credentials()) is None:
            raise StoreError(
                "no credentials were found for the store",
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
                "For a public bucket, set AWS_SKIP_SIGNATURE=true",
            )

        def current() -> dict[str, Any]:
            keys = credentials.get_frozen_credentials()
            return {
                "access_key_id": keys.access_key,
                "secret_access_key": keys.secret_key,
                "token": keys.token,
                "expires_at": datetime.now(timezone.utc) + _ASK_AGAIN if can_expire else None,
            }

        can_expire = hasattr(credentials, "refresh_needed")
        current()  # here a failure keeps its type
        return {"credential_provider": current}


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")
