"""Whether two URLs lead to one server, which would always agree with itself."""

import socket
from urllib.parse import urlsplit

from ..client import COMPLETIONS, Server


def is_one_server(first: Server, second: Server, prompt: list[int]) -> bool:
    """`second` gets one request, to see whose counters move."""
    before = _work_done(first), _work_done(second)
    second.complete([prompt], 0, echo=False)
    after = _work_done(first), _work_done(second)
    counts = [count for count in (*before, *after) if count is not None]
    if len(counts) < 4 or before[1] == after[1]:  # the counters are hidden, or late
        return _is_one_address(first.url, second.url)
    # One counter that is read four times only rises, whatever other clients do meanwhile.
    return counts[0] <= counts[1] < counts[2] <= counts[3]


def _work_done(server: Server) -> float | None:
    # Only the second counter is left under --disable-log-stats.
    wanted = {("vllm:prompt_tokens_total", None), ("http_requests_total", COMPLETIONS)}
    counts = [it.value for it in server.metrics() if (it.name, it.labels.get("handler")) in wanted]
    return sum(counts) if counts else None


def _is_one_address(*urls: str) -> bool:
    first, second = (urlsplit(url) for url in urls)
    ports = {url.port or {"http": 80, "https": 443}[url.scheme] for url in (first, second)}
    if len(ports) > 1 or first.path != second.path:
        return False
    return bool(_addresses(first.hostname or "") & _addresses(second.hostname or ""))


def _addresses(host: str) -> set[str]:
    """The host's name and its addresses. All that belong to this machine count as one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:  # only a proxy knows the name
        found = []
    return {host.rstrip("."), *("here" if _is_here(f, a) else str(a[0]) for f, *_, a in found)}


def _is_here(family: int, address: tuple[object, ...]) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind(address)  # which works only with an address of this machine
    except OSError:
        return False
    return True
