"""A bucket of S3, of Google Cloud Storage, or of a server that speaks their protocol."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from chunkfs.errors import AccessDeniedError, StoreError, UnlistableError, blame
from chunkfs.limits import MAX_METADATA_BYTES
from chunkfs.storage.base import Child
from chunkfs.storage.client import SMALL_BODY, Address
from chunkfs.storage.encodings import decode
from chunkfs.storage.listing import children, parse_page
from chunkfs.storage.remote import IDENTITY, RemoteStore
from chunkfs.storage.replies import Reply
from chunkfs.storage.signing import GoogleToken, S3Signer
from chunkfs.storage.urls import Site, authorization, escape, parse_url

if TYPE_CHECKING:
    from chunkfs.storage.sites import Sites

# The bucket goes in the path, not the host, so that names with dots match the certificate.
ENDPOINTS = {"s3": "https://s3.{region}.amazonaws.com", "gs": "https://storage.googleapis.com"}

_REGION = "[a-z0-9-]{1,40}"
_REGION_IN_ERROR = re.compile(f"<Region>({_REGION})</Region>|The ({_REGION}) location constraint".encode())


class BucketStore(RemoteStore):
    def __init__(self, sites: "Sites", site: Site, root: str | None, endpoint: str | None) -> None:
        super().__init__(sites, site, root)
        if site.scheme == "s3":
            endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self._endpoint = endpoint or ENDPOINTS[site.scheme]
        signed = sites.access.signed
        self._token = GoogleToken(sites.access.timeout) if signed and site.scheme == "gs" else None
        self._signer: S3Signer | None = None
        self._move_to(os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1")

    def list(self, key: str) -> Iterator[Child]:
        prefix = f"{key}/".lstrip("/")
        with blame(self.describe(key)):
            self._confine(key)
            yield from children(self._signer.list(prefix) if self._signer else self._entries(prefix), prefix)

    def _entries(self, prefix: str) -> Iterator[tuple[str, int | None]]:
        query = {"list-type": "2", "prefix": prefix, "delimiter": "/", "encoding-type": "url"}
        resumes: list[tuple[str, str]] = []
        while True:
            text = urlencode([*query.items(), *resumes[-1:]], quote_via=quote, errors="surrogateescape")
            reply = self._send("GET", lambda: self._address(f"?{text}"), IDENTITY, MAX_METADATA_BYTES)  # noqa: B023
            if reply.status == 401 or reply.plainly_forbidden:
                raise UnlistableError(f"cannot be listed: the server answers {reply}; {self._login_advice()}")
            if reply.status != 200:
                raise self._refusal(reply)
            page = parse_page(decode(reply.body, reply.encodings, MAX_METADATA_BYTES))
            yield from page.entries
            if page.resume is None:
                return
            if page.resume in resumes:
                raise StoreError("the server's listing goes round in a circle")
            resumes.append(page.resume)

    def _fetch(self, method: str, key: str, headers: Mapping[str, str], limit: int = SMALL_BODY) -> Reply:
        return self._send(
            method,
            lambda: self._signer.sign(method, key) if self._signer else self._address(escape(key)),
            headers,
            limit,
        )

    def _send(self, method: str, address: Callable[[], Address], headers: Mapping[str, str], limit: int) -> Reply:
        """S3 turns away a request that went to the wrong region, and names the right one."""
        tried = self._region
        reply = self._sites.client.fetch(method, address(), headers, limit)
        if reply.status in (301, 400) and (region := _region_in(reply)) not in (None, tried):
            self._move_to(str(region))
            reply = self._sites.client.fetch(method, address(), headers, limit)
        return reply

    def _move_to(self, region: str) -> None:
        server, path = parse_url(self._endpoint.replace("{region}", region))
        folder = escape(path).rstrip("/")
        self._bucket = Address(str(server), f"{folder}/{self._site.host}", server.query, authorization(server.login))
        if self._sites.access.signed and self._site.scheme == "s3":
            self._signer = S3Signer(self._site.host, f"{server}{folder}", region, self._sites.access.timeout)
        self._region = region

    def _address(self, suffix: str) -> Address:
        origin, target, token, login = self._bucket
        return Address(origin, target + suffix, token, self._token.authorization() if self._token else login)

    def _is_folder(self, key: str, reply: Reply) -> bool:
        if reply.found and reply.labelled_html and reply.looks_like_html and not key.endswith((".html", ".htm")):
            raise StoreError("the server answers with a web page instead of the file (wrong --endpoint?)")
        try:
            # Some tools mark a folder with an empty object of the same name.
            return reply.found and reply.size == 0 and next(self.list(key), None) is not None
        except (UnlistableError, AccessDeniedError):
            return False

    def _stores_encodings(self, reply: Reply) -> bool:
        return True

    def _login_advice(self) -> str:
        if self._sites.access.signed:
            return "check that your credentials are valid and may read this bucket"
        return "if the bucket is private, pass --signed"


def _region_in(reply: Reply) -> str | None:
    header = reply.headers.get("x-amz-bucket-region", "")
    if re.fullmatch(_REGION, header):
        return header
    match = _REGION_IN_ERROR.search(reply.body)
    return (match[1] or match[2]).decode().replace("unspecified", "us-east-1") if match else None
