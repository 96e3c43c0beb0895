"""Buckets: on an S3 server where it can show the case, and on the faulty server where it cannot."""

import gzip
import json
import os
import sys
from urllib.parse import parse_qs, parse_qsl, quote

import pytest
import urllib3
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from chunkfs.errors import AccessDeniedError, OptionError, SourceChangedError, SourceError, UnlistableError
from chunkfs.storage.bucket import ENDPOINTS
from support.servers import S3, faulty_server

DATA = bytes(range(256)) * 40
both_ways = pytest.mark.parametrize("signed", [False, True], ids=["anonymous", "signed"])
pytestmark = pytest.mark.usefixtures("aws_keys")


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/file").write_bytes(DATA)


def error(code, more=""):
    return f"<Error><Code>{code}</Code>{more}</Error>".encode()


def page(*keys, more=""):
    items = "".join(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in keys)
    truncated = "true" if more else "false"
    return f"<ListBucketResult>{items}<IsTruncated>{truncated}</IsTruncated>{more}</ListBucketResult>".encode()


@both_ways
def test_a_listing_follows_its_pages(s3, faulty, connect, signed):
    bucket, names = s3.bucket(), [f"{name} +é" for name in "abcdefg"]
    for position, name in enumerate(names):
        s3.put(bucket, f"data/{name}{'/inner' * (position % 2)}", b"x")

    def relay_with_short_pages(exchange):
        reply = urllib3.request("GET", f"{s3.endpoint}{exchange.path}?max-keys=2&{exchange.query}")
        exchange.answer(reply.status, reply.data)

    faulty.fault = relay_with_short_pages
    root = connect(f"s3://{bucket}/data", endpoint=faulty.url, signed=signed)
    assert next(root.list()).name in names
    assert len(faulty.log) == 1
    assert sorted(root.list()) == [(name, position % 2 == 1) for position, name in enumerate(names)]
    assert len(faulty.log) >= 5


def test_a_server_with_the_older_listing_protocol_is_followed_too(faulty, connect):
    pages = {"": page("a", "b", more=" "), "b": page("c", more="<NextMarker>cc</NextMarker>"), "cc": page("d")}
    faulty.fault = lambda each: each.answer(200, pages[parse_qs(each.query).get("marker", [""])[0]])
    assert [child.name for child in connect("s3://bucket", endpoint=faulty.url).list()] == list("abcd")


@pytest.mark.parametrize(
    "body",
    [
        page("a", more=" "),
        page("a")[:-5],
        page("x/y/z"),
        b"<html></html>",
        b"",
        b'<!DOCTYPE a [<!ENTITY b "c">]>' + page(),
    ],
)
def test_a_listing_that_is_endless_cut_or_none_at_all_is_an_error(faulty, connect, body):
    faulty.fault = lambda exchange: exchange.answer(200, body)
    with pytest.raises(SourceError, match="s3://bucket/: the server"):
        list(connect("s3://bucket", endpoint=faulty.url).list())


@both_ways
def test_folder_markers_are_not_files(s3, connect, signed):
    bucket = s3.bucket()
    for key in ("data/", "data/a/", "data/b", "data/c_$folder$", "data/empty"):
        s3.put(bucket, key, b"")
    for key in ("data/a/1", "data/b/1", "data/c/1"):
        s3.put(bucket, key, b"x")
    root = connect(f"s3://{bucket}/data/", endpoint=s3.endpoint, signed=signed)
    assert sorted(child.name for child in root.list()) == ["a", "b", "c", "empty"]
    assert [name for name in ("a", "b", "c", "empty") if (root / name).is_file()] == ["empty"]
    assert list((root / "a").list()) == [("1", False)]


@both_ways
def test_a_missing_bucket_is_an_error_not_absence(s3, connect, signed):
    root = connect("s3://no-such-bucket/data", endpoint=s3.endpoint, signed=signed)
    for attempt in ((root / "info").stat, lambda: list(root.list())):
        with pytest.raises(SourceError, match=r"s3://no-such-bucket/data.*: the bucket does not exist"):
            attempt()


@both_ways
def test_objects_with_content_encoding_are_decoded_and_replacements_noticed(s3, connect, signed):
    bucket = s3.bucket()
    s3.put(bucket, "packed", gzip.compress(DATA), ContentEncoding="gzip")
    s3.put(bucket, "plain", DATA)
    root = connect(f"s3://{bucket}", endpoint=s3.endpoint, signed=signed)
    packed, plain = (root / "packed").file(), (root / "plain").file()
    assert (packed.size, packed.read(9000, 9100), packed.read_all(len(DATA))) == (len(DATA), DATA[9000:9100], DATA)
    s3.put(bucket, "plain", DATA[::-1])
    with pytest.raises(SourceChangedError):
        plain.read(5, 9)


@both_ways
def test_a_bucket_that_denies_listing_is_unlistable_and_needs_the_flag(faulty, connect, signed):
    faulty.fault = lambda exchange: exchange.status == 404 and exchange.answer(403, error("AccessDenied"))
    root = connect("s3://bucket", endpoint=faulty.url, signed=signed)
    with pytest.raises(UnlistableError):
        list(root.list())
    with pytest.raises(AccessDeniedError, match="--forbidden-is-absent"):
        (root / "nothing").stat()
    root = connect("s3://bucket", endpoint=faulty.url, signed=signed, forbidden_is_absent=True)
    assert ((root / "nothing").stat(), (root / "file").stat().size) == (None, len(DATA))


@both_ways
@pytest.mark.parametrize(
    "refusal",
    [
        (301, error("PermanentRedirect"), {"x-amz-bucket-region": "eu-south-1"}),
        (400, error("IllegalLocationConstraintException", "<Message>The eu-south-1 location constraint</Message>")),
        (400, error("AuthorizationQueryParametersError", "<Region>eu-south-1</Region>")),
    ],
)
def test_the_region_of_a_bucket_is_learnt_once(faulty, connect, tmp_path, monkeypatch, refusal, signed):
    monkeypatch.setitem(ENDPOINTS, "s3", f"{faulty.url}/{{region}}")
    (tmp_path / "eu-south-1").symlink_to(tmp_path)
    faulty.fault = lambda exchange: exchange.path.startswith("/eu-south-1/") or exchange.answer(*refusal)
    assert (connect("s3://bucket", signed=signed) / "file").file().read(5, 9) == DATA[5:9]
    assert [each.path.split("/")[1] for each in faulty.log] == ["us-east-1", *["eu-south-1"] * 3]
    assert ("eu-south-1" in faulty.log[-1].query) == signed


def test_google_may_decompress_or_not_and_its_generation_tells_versions_apart(faulty, connect):
    generation = 1

    def like_google(exchange):
        headers = {"x-goog-generation": generation, "x-goog-stored-content-encoding": "gzip"}
        if "Range" in exchange.asked:  # which it ignores while it decompresses
            exchange.answer(200, DATA, {**headers, "ETag": 'W/"decompressed"'})
        else:
            exchange.answer(200, gzip.compress(DATA), {**headers, "ETag": '"stored"', "Content-Encoding": "gzip"})
        del exchange.headers["Content-Length"]

    faulty.fault = like_google
    file = (connect("gs://bucket", endpoint=faulty.url) / "file").file()
    assert (file.size, file.read(5, 9), file.read_all(len(DATA))) == (len(DATA), DATA[5:9], DATA)
    generation = 2
    with pytest.raises(SourceChangedError):
        file.read_all(len(DATA))


@pytest.mark.parametrize("name", ["file", "a b+c", "100%41", "größe", "a:b=c~*(1)"])
def test_signatures_are_those_that_botocore_computes(faulty, connect, name):
    """The S3 server of these tests checks only that there is one."""
    (connect("s3://bucket", endpoint=faulty.url, signed=True) / name).stat()
    arrived = faulty.log[0]
    query = dict(parse_qsl(arrived.query))
    signature = query.pop("X-Amz-Signature")
    request = AWSRequest(arrived.method, f"http://{arrived.asked['Host']}{quote(arrived.path)}", params=query)
    request.context["timestamp"] = query["X-Amz-Date"]
    signer = S3SigV4QueryAuth(Credentials(S3.KEY, S3.SECRET), "s3", "us-east-1")
    assert arrived.path == f"/bucket/{name}"
    assert signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


def test_credentials_are_sent_only_with_signed(s3, faulty, connect):
    (connect("s3://bucket", endpoint=faulty.url) / "file").stat()
    (connect("gs://bucket", endpoint=faulty.url) / "file").stat()
    assert {(each.query, each.asked["Authorization"]) for each in faulty.log} == {("", None)}
    bucket = s3.bucket(public=False)
    s3.put(bucket, "file", DATA, public=False)
    with pytest.raises(AccessDeniedError, match="pass --signed"):
        (connect(f"s3://{bucket}", endpoint=s3.endpoint) / "file").stat()


def test_a_profile_serves_where_no_key_is_set_and_none_at_all_is_explained(faulty, connect, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_ENDPOINT_URL", faulty.url)
    with pytest.raises(AccessDeniedError, match=r"s3://bucket/: --signed found no credentials.*AWS_PROFILE"):
        connect("s3://bucket", signed=True)
    (tmp_path / "profiles").write_text("[lab]\naws_access_key_id = from-profile\naws_secret_access_key = dummy\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "profiles"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    (connect("s3://bucket", signed=True) / "file").stat()
    assert "X-Amz-Credential=from-profile" in faulty.log[0].query


def test_the_machine_is_asked_for_its_role_only_with_signed(faulty, connect, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with faulty_server(tmp_path) as machine:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", machine.url)
        assert (connect("s3://bucket", endpoint=faulty.url) / "file").is_file()
        assert machine.log == []
        with pytest.raises(AccessDeniedError, match="--signed found no credentials"):
            (connect("s3://bucket", endpoint=faulty.url, signed=True) / "file").stat()
        assert machine.log != []


def test_signing_after_a_fork_is_refused_rather_than_left_to_hang(faulty, connect, monkeypatch):
    connect("s3://bucket", endpoint=faulty.url, signed=True)
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(SourceError, match=r's3://bucket/: .* "spawn"'):
        connect("s3://bucket", endpoint=faulty.url, signed=True)
    assert (connect("s3://bucket", endpoint=faulty.url) / "file").is_file()


def test_a_refused_signature_is_not_quoted(faulty, connect, caplog):
    caplog.set_level("DEBUG", "urllib3")
    faulty.fault = lambda each: each.answer(403, error("SignatureDoesNotMatch", f"{each.query} {each.asked}"))
    root = connect("s3://bucket", endpoint=faulty.url, signed=True, forbidden_is_absent=True)
    for attempt in ((root / "file").stat, lambda: list(root.list())):
        with pytest.raises(AccessDeniedError, match="SignatureDoesNotMatch") as caught:
            attempt()
        assert S3.KEY not in f"{caught.value} {caplog.text}"


def test_google_credentials_become_a_token_for_that_server_alone(faulty, connect, tmp_path, monkeypatch):
    with pytest.raises(AccessDeniedError, match="gcloud auth application-default login"):
        connect("gs://bucket", endpoint=faulty.url, signed=True)
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with faulty_server(tmp_path) as issuer, faulty_server(tmp_path) as mirror:
        account = {"type": "service_account", "project_id": "dummy", "client_email": "dummy@example.invalid"}
        (tmp_path / "key.json").write_text(
            json.dumps({**account, "private_key": key.decode(), "token_uri": issuer.url})
        )
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        issuer.fault = lambda exchange: exchange.answer(400, b'{"error": "invalid_grant"}')
        root = connect("gs://bucket", endpoint=faulty.url, signed=True)
        for _ in range(2):
            with pytest.raises(AccessDeniedError, match="no credentials that work"):
                (root / "file").stat()
        issuer.fault = lambda exchange: exchange.answer(200, b'{"access_token": "dummy-token", "expires_in": 3600}')
        faulty.fault = lambda exchange: exchange.answer(302, headers={"Location": mirror.url + exchange.path})
        assert (connect("gs://bucket", endpoint=faulty.url, signed=True) / "file").file().read(5, 9) == DATA[5:9]
    assert len(issuer.log) == 2
    assert {each.asked["Authorization"] for each in faulty.log} == {"Bearer dummy-token"}
    assert {each.asked["Authorization"] for each in mirror.log} == {None}


@pytest.mark.parametrize(("scheme", "module"), [("s3", "obstore.store"), ("gs", "google.auth")])
def test_only_signed_access_needs_the_extra(faulty, connect, monkeypatch, scheme, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert (connect(f"{scheme}://bucket", endpoint=faulty.url) / "file").is_file()
    with pytest.raises(SourceError, match=r'pip install "\.\[cloud\]"'):
        connect(f"{scheme}://bucket", endpoint=faulty.url, signed=True)


def test_an_endpoint_must_be_a_url(connect):
    with pytest.raises(OptionError, match="--endpoint"):
        connect("s3://bucket", endpoint="127.0.0.1:9000")
