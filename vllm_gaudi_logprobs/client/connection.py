"""HTTP to one vLLM server: its address, its key, the proxy, retries, and errors in plain words."""

import ipaddress
import json
import os
import ssl
import urllib.request
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from urllib3 import PoolManager, ProxyManager, Retry, make_headers
from urllib3.exceptions import HTTPError, ProtocolError

from .errors import CannotRun, HttpFailure, RequestFailure

_TIMEOUT_SECONDS = 900  # a server that skipped warm-up compiles on its first requests
_GET_TIMEOUT_SECONDS = 20
_PAUSES = (0.5, 1, 2, 4, 8)  # seconds before each retry
_MAY_PASS = (408, 429, 502, 503, 504)
_ABOUT_ONE_REQUEST = (400, 413, 422, 500)
_MOST_KEPT_OPEN = 1024
_ROUTES = ("/v1", "/v1/completions", "/v1/chat/completions", "/v1/prompt_logprobs")


class _Retry(Retry):
    def increment(self, *args: Any, **details: Any) -> Any:
        """Of the errors, only a cut connection is tried again. A timeout has taken long enough."""
        error = details.get("error")
        cut = ProtocolError | ConnectionResetError  # behind a proxy, only the cause shows it
        is_final = error and not (isinstance(error, cut) or isinstance(_cause(error), cut))
        return Retry.increment(self.new(total=0) if is_final else self, *args, **details)

    def get_backoff_time(self) -> float:
        return _PAUSES[len(self.history) - 1]

    def parse_retry_after(self, retry_after: str) -> float:
        return min(int(retry_after), 60) if retry_after.isdecimal() else 0


class Connection:
    """Threads may share it. `key` takes the place of the variable's value."""

    def __init__(
        self, url: str, key_variable: str, retry: bool = False, key: str | None = None
    ) -> None:
        self.url, login = _address(url, "the server's URL")
        # People paste the URL that another client was given, with a route at its end.
        self.url = self.url.removesuffix(next(filter(self.url.endswith, _ROUTES), ""))
        self._key_name = key_variable if key is None else "api_key"
        key = (os.environ.get(key_variable, "") if key is None else key).strip()
        if not (key.isascii() and key.isprintable()):
            raise CannotRun(f"{self._key_name} holds characters that an API key cannot have")
        self._headers = {"content-type": "application/json"}
        self._headers |= (
            {"authorization": f"Bearer {key}"} if key else make_headers(basic_auth=login)
        )
        self._proxy, self._proxy_login = _proxy(self.url)
        self._retry = _Retry(
            # Without `retry` too, an idle socket may close as it is reused, and /metrics redirect.
            total=len(_PAUSES) if retry else 2,
            status=None if retry else 0,
            status_forcelist=_MAY_PASS,
            allowed_methods=None,  # scoring changes nothing, so a POST can be sent again
            raise_on_status=False,
        )

    def call(self, path: str, field: str | None, body: Any = None) -> Any:
        """The JSON answer, or one field of it. With a body this is a POST, otherwise a GET."""
        answer = self.read(path, body)
        try:
            return json.loads(answer)[field] if field else json.loads(answer)
        except (ValueError, LookupError, TypeError) as error:
            raise CannotRun(f"{self.url}{path} does not answer as vLLM does{self._via}") from error

    def read(self, path: str, body: Any = None) -> bytes:
        # Arrays, tensors and their scalars have `tolist`.
        data = None if body is None else json.dumps(body, default=lambda it: it.tolist()).encode()
        try:
            response = self._send(path, data, self._retry)
        except HTTPError as error:
            gone = "stopped answering; its engine may be dead"
            state = "cannot be reached" if body is None else gone
            cause = _cause(error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                state = "is not trusted; name its authority's certificate in SSL_CERT_FILE"
            raise CannotRun(f"{self.url} {state} ({cause}){self._via}") from error
        if response.status >= 300:
            raise self._explain(path, response)
        return bytes(response.data)

    def _send(self, path: str, data: bytes | None, retry: Retry) -> Any:
        return _sockets(os.getpid(), self._proxy, self._proxy_login).urlopen(
            "GET" if data is None else "POST",
            self.url + path,
            body=data,
            headers=self._headers,
            retries=retry,
            timeout=_GET_TIMEOUT_SECONDS if data is None else _TIMEOUT_SECONDS,
            # A redirect may lose the API key and a POST's body. Only /metrics needs neither.
            redirect=path == "/metrics",
            enforce_content_length=True,  # which urllib3 1 does not by default
        )

    @property
    def _via(self) -> str:
        proxy = self._proxy.partition("://")[2]
        return proxy and f" (through the proxy {proxy}; no_proxy bypasses it)"

    def _explain(self, path: str, response: Any) -> HttpFailure:
        status, url = response.status, self.url + path
        try:
            said = json.loads(response.data)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            said = None
        quoted = f". It said: {said}" if said else ""
        if status < 400:
            place = _without_secrets(urljoin(url, response.headers.get("Location", "")))
            message = f"{url} redirects to {place} (HTTP {status}); give the final URL"
        elif self._proxy and said is None and status != 401:  # this may be the proxy's own answer
            message = f"{url} gave HTTP {status}: {response.reason}"
        elif status in (401, 403):
            message = f"{self.url} refused the API key (HTTP {status}); set {self._key_name}"
            message += quoted
        elif status >= 500 and not self._is_healthy():
            message = f"the engine at {self.url} is dead (HTTP {status}); see the server's log"
            message += quoted
        else:
            advice = "; see the server's log" if status >= 500 else ""
            message = f"{url} answered HTTP {status}: {said or response.reason}{advice}"
            if status in _ABOUT_ONE_REQUEST:
                return RequestFailure(message + self._via, status)
        return HttpFailure(message + self._via, status)

    def _is_healthy(self) -> bool:
        try:
            return bool(
                self._send("/health", None, Retry(0)).status < 500
            )  # a dead engine's is 503
        except HTTPError:
            return False


@cache
def _sockets(process: int, proxy: str, login: str | None) -> PoolManager:
    """A forked process needs sockets of its own, or it would read its parent's answers."""
    limits: dict[str, Any] = {"num_pools": _MOST_KEPT_OPEN, "maxsize": _MOST_KEPT_OPEN}
    if not proxy:
        return PoolManager(**limits)
    return ProxyManager(proxy, proxy_headers=make_headers(proxy_basic_auth=login), **limits)


def _address(url: str, name: str) -> tuple[str, str | None]:
    """The URL without its secrets, and its login. A bad one is not quoted: it may hold those."""
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    with suppress(ValueError):
        parts = urlsplit(url)
        # A password's own / ? or # would end the host early, and pass for a port or a fragment.
        is_whole = parts.hostname and parts.port != 0 and "@" not in parts.fragment
        if is_whole and parts.scheme in ("http", "https"):
            login = parts.username and unquote(f"{parts.username}:{parts.password or ''}")
            return _without_secrets(url).rstrip("/"), login or None
    raise CannotRun(
        f"{name} is not an http or https URL with a host and a valid port; "
        "percent-encode any / ? or # in its password"
    )


def _without_secrets(url: str) -> str:
    """A URL goes into messages, reports and saved folders."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _proxy(url: str) -> tuple[str, str | None]:
    """The environment's proxy for this URL, and its login. A proxy cannot reach our loopback."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified  # vLLM prints 0.0.0.0
    except ValueError:
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
    proxy = urllib.request.getproxies().get(parts.scheme)
    if is_local or not proxy or urllib.request.proxy_bypass(parts.netloc):
        return "", None
    return _address(proxy, f"{parts.scheme}_proxy")


def _cause(error: BaseException) -> BaseException:
    """The socket's own error, which urllib3 wraps several times."""
    inner = [it for it in (*error.args, error.__cause__) if isinstance(it, BaseException)]
    return _cause(inner[-1]) if inner else error
