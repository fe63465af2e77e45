"""Reaches S3, GCS and Azure through obstore, which takes its keys from the environment."""

import contextlib
import html
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import obstore
from obstore import exceptions
from obstore.store import from_url

from onward.mirror.bucket import Conflict, Refused, Unreachable, Version

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import ObjectStore

# A request for the lease must fail well before the lease runs out. A piece may share a slow link.
_QUICK, _PATIENT = timedelta(seconds=15), timedelta(minutes=5)
_ENDPOINT_VARIABLE = re.compile(r"(AWS|AZURE)_\w*ENDPOINT\w*")
_REFUSAL = re.compile(r"NoSuchBucket|ContainerNotFound|InvalidBucketName|\b40[13] [A-Z]")


class CloudBucket:
    """Is the `Bucket` behind an `s3://`, `gs://` or `az://` URL."""

    def __init__(self, url: str) -> None:
        with _translated():
            self._quick = _client(url, _QUICK, retries=2)
            self._patient = _client(url, _PATIENT, retries=5)

    def put(self, key: str, content: bytes) -> None:
        with _translated():
            obstore.put(self._patient, key, content, use_multipart=False)

    def get(self, key: str) -> Iterator[memoryview]:
        with _translated(), _unless_absent():
            # As the network gives them: to join them would be one more copy, into fresh memory.
            for chunk in obstore.get(self._patient, key).stream(min_chunk_size=1):
                yield memoryview(chunk)

    def sizes(self, folder: str) -> dict[str, int]:
        with _translated():
            found = obstore.list(self._patient, folder).collect()
        return {each["path"]: each["size"] for each in found}

    def delete(self, keys: Collection[str]) -> None:
        try:
            with _translated():
                obstore.delete(self._patient, list(keys))
        except Unreachable:  # Some stores fail the whole call for one key that is gone.
            for key in keys:
                with _translated(), _unless_absent():
                    obstore.delete(self._quick, key)

    def read(self, key: str) -> Version | None:
        with _translated(), _unless_absent():
            answer = obstore.get(self._quick, key)
            meta = answer.meta
            return Version(bytes(answer.bytes()), _tag_of(meta), meta["last_modified"].timestamp())
        return None

    def swap(self, key: str, content: bytes, expected: str | None) -> str:
        mode: PutMode = json.loads(expected) if expected else "create"
        with _translated():
            result = obstore.put(self._quick, key, content, mode=mode)
        return _tag_of(result)


def _tag_of(facts: Mapping[str, object]) -> str:
    """Name a version. S3 and Azure go by the ETag, and GCS by a number."""
    return json.dumps({name: facts[name] for name in ("e_tag", "version") if facts[name]})


def _client(url: str, timeout: timedelta, retries: int) -> "ObjectStore":
    endpoints = [value for name, value in os.environ.items() if _ENDPOINT_VARIABLE.fullmatch(name)]
    options: dict[str, Any] = {
        "client_options": {"timeout": timeout},
        "retry_config": {"max_retries": retries, "retry_timeout": timeout},
    }
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        options["client_options"]["allow_http"] = True
    if url.startswith("s3:"):
        # Every piece has a checksum of its own, which costs far less than the signature's SHA-256.
        options["unsigned_payload"] = True
    return from_url(url, **options)


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    """Pass over an object that is not there, but not over a bucket that is not."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError) as error:
        if _REFUSAL.search(str(error)):
            raise


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Turn obstore's errors into the mirror's."""
    try:
        yield
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError) as error:
        if _REFUSAL.search(str(error)):
            raise Refused(cause_in(str(error))) from None
        raise Conflict from None
    except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
        kind = Refused if _REFUSAL.search(str(error)) else Unreachable
        raise kind(cause_in(str(error))) from None


def cause_in(message: str) -> str:
    """Return the cause in one of obstore's messages, without what may hold a credential.

    A server's answer may quote the key and the signature, and an address may carry a token.
    """
    if code := re.search(r"<Code>(\w+)</Code>", message):
        return f"the server answers {code[1]}"
    if status := re.search(r"status code: ([0-9]{3}[A-Za-z ]*)", message):
        return f"the server answers {status[1].strip()}"
    first = html.unescape(message.partition("\n")[0])
    address = re.search(r"https?://(?:[^/\s@]*@)?([^/?\s]+)", first)
    if not address:
        return first[:200]
    reason = re.search(r"Connection re\w+|dns error|[Tt]imed ?[Oo]ut|[Cc]ertificate", message)
    detail = f" ({reason[0].lower()})" if reason else ""
    if re.search(r"/latest/api/token|/metadata/identity|/computeMetadata/", first):
        return f"no credentials are in the environment, and {address[1]} gives none{detail}"
    return f"no answer from {address[1]}{detail}"
