"""A plain web server, which hands out files by name and lists nothing."""

from collections.abc import Iterator, Mapping

from chunkfs.errors import SourceError, UnlistableError, blame
from chunkfs.storage.base import Child
from chunkfs.storage.client import SMALL_BODY, Address, adds_slash
from chunkfs.storage.remote import IDENTITY, RemoteStore
from chunkfs.storage.replies import Reply
from chunkfs.storage.urls import authorization, escape

_NO_SUCH_NAME = "chunkfs-expects-404"


class WebStore(RemoteStore):
    def list(self, key: str) -> Iterator[Child]:
        if key == self._root:
            raise UnlistableError(self._why_nothing_is_known(key), self.describe(key))
        raise UnlistableError("cannot be listed, because plain HTTP has no listing", self.describe(key))

    def _why_nothing_is_known(self, key: str) -> str:
        """The source itself is wrong in most cases where it needs listing, so this is worth a request."""
        with blame(self.describe(key)):
            reply = self.cache.get((self, "root", self.cache.epoch()), self._fetch, "GET", key, {"Range": "bytes=0-0"})
        answer = "" if reply.found or adds_slash(escape(key), reply) else f"the server answers {reply} here, and "
        return (
            f"{answer}plain HTTP has no listing from which to learn names; give the URL of a folder that holds"
            " a volume's metadata, or of a single file, or use s3:// or gs:// for a bucket"
        )

    def _fetch(self, method: str, key: str, headers: Mapping[str, str], limit: int = SMALL_BODY) -> Reply:
        site = self._site
        address = Address(str(site), escape(key), site.query, authorization(site.login))
        return self._sites.client.fetch(method, address, headers, limit)

    def _is_folder(self, key: str, reply: Reply) -> bool:
        if reply.found:
            return reply.labelled_html and self._is_index_page(key)
        if reply.status == 403:
            # Many servers forbid a folder's own URL. The source is no chunk, so a mistake here cannot show as zeros.
            return key == self._root
        return 300 <= reply.status < 400 and adds_slash(escape(key), reply)

    def _is_index_page(self, key: str) -> bool:
        """What is labelled HTML may be a folder's index, a login page, a real page, or data with the wrong label."""
        if key.endswith((".html", ".htm", ".xhtml")):
            return False
        if self._look("GET", f"{key}/{_NO_SUCH_NAME}").found:
            raise SourceError(
                "the server answers with a web page whatever is asked for (a login page, or a viewer's URL?),"
                " so files cannot be told from missing ones"
            )
        if not self._fetch("GET", key, IDENTITY).looks_like_html:
            return False
        if self._look("GET", f"{key}/").found:
            return True
        raise SourceError("the server answers with a web page instead of the file (a login or error page?)")

    def _login_advice(self) -> str:
        if self._site.login or self._site.query:
            return "check the password or token in the URL"
        return "if it needs a login, write user:password@ before the host"
