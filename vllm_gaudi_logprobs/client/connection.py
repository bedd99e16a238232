"""HTTP to one vLLM server: its address, its key, the proxy, retries, and errors in plain words."""

import ipaddress
import json
import os
import re
import ssl
import time
import urllib.request
from contextlib import suppress
from http.cookiejar import DefaultCookiePolicy
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.exceptions import ChunkedEncodingError
from urllib3.util import Retry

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
        """Of the errors, only a reset is tried again. A timeout has taken long enough already."""
        error = details.get("error")
        is_final = error and not isinstance(_cause(error), ConnectionResetError | BrokenPipeError)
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
        address = _base(url)
        self.url, self._login = _without_secrets(address), requests.utils.get_auth_from_url(address)
        self._key_name = key_variable if key is None else "api_key"
        self._key = (os.environ.get(key_variable, "") if key is None else key).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CannotRun(f"{self._key_name} holds characters that an API key cannot have")
        self._pauses, self._proxies = _PAUSES if retry else (), _proxies(self.url)
        # A proxy's URL may hold a password, which stays out of messages.
        self._proxy = "".join(self._proxies.values()).rpartition("@")[2]
        self._sessions: dict[int, requests.Session] = {}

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
            response, content = self._exchange(path, data)
        except (OSError, ValueError) as error:  # the errors of requests are OSErrors
            gone = "stopped answering; its engine may be dead"
            state = "cannot be reached" if body is None else gone
            raise CannotRun(f"{self.url} {state} ({_cause(error)}){self._via}") from error
        if response.status_code >= 300:
            raise self._explain(path, response, content)
        return content

    def _exchange(self, path: str, data: bytes | None) -> tuple[requests.Response, bytes]:
        for pause in self._pauses:
            with suppress(ChunkedEncodingError):  # `Retry` does not see a body that is cut off
                return self._send(path, data)
            time.sleep(pause)
        return self._send(path, data)

    def _send(self, path: str, data: bytes | None) -> tuple[requests.Response, bytes]:
        with self._session().request(
            "GET" if data is None else "POST",
            self.url + path,
            data=data,
            timeout=_GET_TIMEOUT_SECONDS if data is None else _TIMEOUT_SECONDS,
            # A redirect may lose the API key and a POST's body. Only /metrics needs neither.
            allow_redirects=path == "/metrics",
            stream=True,
        ) as response:
            return response, b"".join(response.iter_content(2**20))  # `content` reads 10 KiB

    def _session(self) -> requests.Session:
        """A forked process needs sockets of its own, or it would read its parent's answers."""
        if session := self._sessions.get(os.getpid()):
            return session
        session = requests.Session()
        # The environment would bring other rules for proxies, and a login from ~/.netrc.
        session.trust_env, session.proxies, session.verify = False, self._proxies, _authorities()
        session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=()))
        session.headers.update({"Content-Type": "application/json", "Accept-Encoding": "identity"})
        if self._key:
            session.headers["Authorization"] = f"Bearer {self._key}"
        elif any(self._login):
            session.auth = self._login
        retry = _Retry(
            total=len(self._pauses) or 1,  # the server may close an idle socket as it is reused
            status=len(self._pauses),
            status_forcelist=_MAY_PASS,
            allowed_methods=None,  # scoring changes nothing, so a POST can be sent again
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(pool_maxsize=_MOST_KEPT_OPEN, max_retries=retry))
        return self._sessions.setdefault(os.getpid(), session)

    @property
    def _via(self) -> str:
        return self._proxy and f" (through the proxy {self._proxy}; no_proxy bypasses it)"

    def _explain(self, path: str, response: requests.Response, content: bytes) -> HttpFailure:
        status, url = response.status_code, self.url + path
        try:
            said = json.loads(content)["error"]["message"]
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
        once = Connection(self.url, self._key_name, key=self._key)  # a dead engine answers 503
        try:
            return once._send("/health", None)[0].status_code < 500
        except OSError:
            return False


def _base(url: str) -> str:
    """People paste the URL that another client was given, with a route at its end."""
    base = re.split("[?#]", url)[0].strip().rstrip("/")
    base = next((base.removesuffix(route) for route in _ROUTES if base.endswith(route)), base)
    base = base if "://" in base else f"http://{base}"
    if not base.startswith(("http://", "https://")):
        raise CannotRun(f"{_without_secrets(base)} is not an http or https URL")
    return base


def _without_secrets(url: str) -> str:
    """A URL goes into messages, reports and saved folders."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _proxies(url: str) -> dict[str, str]:
    """The environment's proxy for this URL, if any. A proxy cannot reach our loopback."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified  # vLLM prints 0.0.0.0
    except ValueError:
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
    proxy = urllib.request.getproxies().get(parts.scheme)
    if is_local or not proxy or urllib.request.proxy_bypass(parts.netloc):
        return {}
    return {parts.scheme: proxy}


def _authorities() -> str | bool:
    """The certificates that this host trusts. Those of requests lack a company's own."""
    system = ssl.get_default_verify_paths()
    named = map(os.environ.get, ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"))
    return next(filter(None, (*named, system.cafile, system.capath)), True)


def _cause(error: BaseException) -> BaseException:
    """The socket's own error, which urllib3 and requests wrap several times."""
    inner = [it for it in (*error.args, error.__cause__) if isinstance(it, BaseException)]
    return _cause(inner[-1]) if inner else error
