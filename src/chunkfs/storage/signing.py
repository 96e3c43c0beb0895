"""Credentials for --signed. Nothing else looks for any.

The libraries only vouch for requests, which our own client sends: obstore cannot read an object that Google serves
with Content-Encoding. Their errors may quote credentials, so only the kind of an error is passed on.
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar, cast
from urllib.parse import urlsplit

from chunkfs.errors import AccessDeniedError, SourceError, StoreError, UnlistableError
from chunkfs.storage.client import Address

_MISSING_EXTRA = '--signed needs the cloud extra: run pip install ".[cloud]" in a clone of chunkfs'
_SIGNATURE_LIFE = timedelta(hours=1)
_PAUSE_AFTER_FAILURE = 5.0
_GOOGLE_REMEDY = "run gcloud auth application-default login, or set GOOGLE_APPLICATION_CREDENTIALS"
_READ_ONLY = "https://www.googleapis.com/auth/devstorage.read_only"


class S3Signer:
    _process: ClassVar[int | None] = None  # the one in which obstore started its threads

    def __init__(self, bucket: str, endpoint: str, region: str, timeout: float) -> None:
        if S3Signer._process not in (None, os.getpid()):  # obstore would wait for those threads for ever
            raise StoreError('signed access to S3 does not survive a fork; start processes with the method "spawn"')
        S3Signer._process = os.getpid()
        try:
            from obstore.store import S3Store
        except ImportError:
            raise StoreError(_MISSING_EXTRA) from None
        wait = timedelta(seconds=timeout)
        with _obstore_errors():
            self._store = S3Store(
                bucket,
                config={"region": region, "aws_endpoint_url_s3": endpoint, "virtual_hosted_style_request": False},
                client_options={"allow_http": endpoint.startswith("http:"), "timeout": wait},
                retry_config={"max_retries": 4, "retry_timeout": wait},
                credential_provider=_profile_credentials(),
            )

    def sign(self, method: str, key: str) -> Address:
        import obstore

        with _obstore_errors():
            url = urlsplit(obstore.sign(self._store, cast(Any, method), key[1:], _SIGNATURE_LIFE))
        return Address(f"{url.scheme}://{url.netloc}", url.path, url.query)

    def list(self, prefix: str) -> Iterator[tuple[str, int | None]]:
        """As `Page.entries`, with repeats."""
        with _obstore_errors():
            # obstore lists a folder only in full, and many callers just ask whether there is anything in it.
            for first in next(iter(self._store.list(prefix, chunk_size=1)), ()):
                name, slash, _ = first["path"].removeprefix(prefix).partition("/")
                if slash and first["path"].startswith(prefix):
                    yield f"{prefix}{name}/", None
                elif first["size"] and first["path"].startswith(prefix):
                    yield first["path"], first["size"]
            found = self._store.list_with_delimiter(prefix)
        yield from ((f"{folder}/", None) for folder in found["common_prefixes"])
        yield from ((item["path"], item["size"]) for item in found["objects"] if f"{item['path']}/" != prefix)


def _profile_credentials() -> Any:
    """obstore knows variables and machine roles. Profiles and single sign-on come from boto3, if it is installed."""
    if "AWS_ACCESS_KEY_ID" in os.environ or find_spec("boto3") is None:
        return None
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        # boto3 renews credentials at least ten minutes before they end, so it must be asked more often than that.
        return Boto3CredentialProvider(ttl=timedelta(minutes=9))
    except Exception as error:
        raise _no_credentials("set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", error) from None


@contextmanager
def _obstore_errors() -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except Exception as error:
        text = str(error)
        code = re.search("<Code>([A-Za-z0-9.]{1,64})</Code>", text)
        if code and code[1] == "AccessDenied":
            raise UnlistableError("cannot be listed: your credentials do not allow it") from None
        if code and code[1] == "NoSuchBucket":
            raise StoreError("the bucket does not exist") from None
        if code:
            raise (AccessDeniedError if "403 Forbidden" in text else SourceError)(
                f"the server answers {code[1]}"
            ) from None
        if re.search("empty path segment|illegal character", text, re.IGNORECASE):
            raise StoreError("--signed cannot handle a key with a control character, // or /./ in it") from None
        if re.search("/latest/|credential|AccessKey", text, re.IGNORECASE):
            raise _no_credentials("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", error) from None
        raise StoreError(f"the signed request failed ({type(error).__name__}); is the server reachable?") from None


class GoogleToken:
    """A token from the application default credentials. Signed URLs would leave out those who have only a login."""

    def __init__(self, timeout: float) -> None:
        try:
            import google.auth
            from google.auth.transport.requests import Request
        except ImportError:
            raise StoreError(_MISSING_EXTRA) from None
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._next_try = 0.0
        self._request = partial(Request(), timeout=timeout)
        try:
            self._credentials: Any = google.auth.default(scopes=[_READ_ONLY])[0]
        except Exception as error:
            raise _no_credentials(_GOOGLE_REMEDY, error) from None

    def authorization(self) -> str:
        with self._lock:
            if not self._credentials.valid:
                self._renew()
            return f"Bearer {self._credentials.token}"

    def _renew(self) -> None:
        # Requests queue up behind the lock, and must not each wait for the same failure.
        if time.monotonic() >= self._next_try:
            try:
                self._credentials.refresh(self._request)
                return
            except Exception as error:
                self._failure, self._next_try = error, time.monotonic() + _PAUSE_AFTER_FAILURE
        raise _no_credentials(_GOOGLE_REMEDY, self._failure)


def _no_credentials(remedy: str, error: Exception | None) -> AccessDeniedError:
    return AccessDeniedError(f"--signed found no credentials that work ({type(error).__name__}); {remedy}")
