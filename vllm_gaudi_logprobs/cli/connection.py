"""HTTP to one vLLM server: its address, its key, the proxy, retries, and errors in plain words."""

import http.client
import ipaddress
import json
import os
import time
import urllib.request
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit

from .errors import CannotRun, Unscorable

_TIMEOUT_SECONDS = 900  # a server that skipped warm-up compiles on its first requests
_GET_TIMEOUT_SECONDS = 20
_PAUSES = (0.5, 1, 2, 4, 8)  # seconds before each retry
_ABOUT_ONE_REQUEST = (400, 413, 422, 500)
_ROUTES = ("/v1", "/v1/completions", "/v1/chat/completions", "/v1/prompt_logprobs")


class HttpFailure(CannotRun):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class RequestFailure(HttpFailure, Unscorable):
    """The server is alive, and the error is about this one request."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    """A redirect would lose the API key and a POST's body. Only /metrics needs neither."""

    def redirect_request(self, request: urllib.request.Request, *details: Any) -> Any:
        is_metrics = request.selector.rstrip("/").endswith("/metrics")
        return super().redirect_request(request, *details) if is_metrics else None


class Connection:
    def __init__(self, url: str, key_variable: str, retry: bool = False) -> None:
        self.url = _base(url)
        self._key, self._key_variable = os.environ.get(key_variable, "").strip(), key_variable
        if not (self._key.isascii() and self._key.isprintable()):
            raise CannotRun(f"{key_variable} holds characters that an API key cannot have")
        self._pauses = _PAUSES if retry else ()
        proxies = _proxies(self.url)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies), _Redirects)
        # A proxy's URL may hold a password, which stays out of messages.
        self._proxy = "".join(proxies.values()).rpartition("@")[2]

    def call(self, path: str, field: str | None, body: Any = None) -> Any:
        """The JSON answer, or one field of it. With a body this is a POST, otherwise a GET."""
        answer = self.read(path, body)
        try:
            return json.loads(answer)[field] if field else json.loads(answer)
        except (ValueError, LookupError, TypeError) as error:
            raise CannotRun(f"{self.url}{path} does not answer as vLLM does{self._via}") from error

    def read(self, path: str, body: Any = None) -> bytes:
        pauses = iter(self._pauses)
        while True:
            try:
                return self._send(path, body)
            except (OSError, ValueError, http.client.HTTPException) as error:
                if not _may_pass(error) or (pause := next(pauses, None)) is None:
                    raise self._explain(path, body, error) from error
                time.sleep(max(pause, _retry_after(error)))

    def _send(self, path: str, body: Any = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data)
        request.add_header("Content-Type", "application/json")
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        timeout = _GET_TIMEOUT_SECONDS if body is None else _TIMEOUT_SECONDS
        with self._opener.open(request, timeout=timeout) as response:
            return bytes(response.read())

    @property
    def _via(self) -> str:
        return self._proxy and f" (through the proxy {self._proxy}; no_proxy bypasses it)"

    def _explain(self, path: str, body: Any, error: Exception) -> CannotRun:
        if not isinstance(error, HTTPError):
            gone = "stopped answering; its engine may be dead"
            state = "cannot be reached" if body is None else gone
            return CannotRun(f"{self.url} {state} ({getattr(error, 'reason', error)}){self._via}")
        status = error.code
        try:
            said = json.load(error)["error"]["message"]
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
            said = None
        if 300 <= status < 400:
            target = urlsplit(urljoin(self.url + path, error.headers.get("Location", "")))
            # Its user and its query may hold secrets, which stay out of messages.
            place = f"{target.scheme}://{target.netloc.rpartition('@')[2]}{target.path}"
            message = f"{self.url}{path} redirects to {place} (HTTP {status}); give the final URL"
        elif self._proxy and said is None and status != 401:  # this may be the proxy's own answer
            message = f"{self.url}{path} gave HTTP {status}: {error.reason}"
        elif status in (401, 403):
            message = f"{self.url} refused the API key (HTTP {status}); set {self._key_variable}"
        elif status >= 500 and not self._is_healthy():
            message = f"the engine at {self.url} is dead (HTTP {status}); see the server's log"
        else:
            advice = "; see the server's log" if status >= 500 else ""
            message = f"{self.url}{path} answered HTTP {status}: {said or error.reason}{advice}"
            if status in _ABOUT_ONE_REQUEST:
                return RequestFailure(message + self._via, status)
        return HttpFailure(message + self._via, status)

    def _is_healthy(self) -> bool:
        try:
            self._send("/health")
        except HTTPError as error:
            return error.code < 500
        except (OSError, http.client.HTTPException):
            return False
        return True


def _base(url: str) -> str:
    """People paste the URL that another client was given, with a route at its end."""
    base = url.strip().rstrip("/")
    base = next((base.removesuffix(route) for route in _ROUTES if base.endswith(route)), base)
    base = base if "://" in base else f"http://{base}"
    if not base.startswith(("http://", "https://")):
        raise CannotRun(f"{url} is not an http or https URL")
    return base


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


def _may_pass(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code in (408, 429, 502, 503, 504)
    cut_off = ConnectionResetError | BrokenPipeError | http.client.IncompleteRead
    return isinstance(getattr(error, "reason", error), cut_off)


def _retry_after(error: Exception) -> int:
    seconds = error.headers.get("Retry-After", "") if isinstance(error, HTTPError) else ""
    return min(int(seconds), 60) if seconds.isdecimal() else 0
