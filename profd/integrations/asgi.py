"""Gives each HTTP request of an ASGI application a range. profd/asgi.py is its public name.

Under `profctl run --asgi`, launch/startup calls `instrument` once a server has been imported.
Of what a client sends, only the method is recorded, and only if it is a standard one.
"""

from collections.abc import Awaitable, Callable, MutableMapping
from functools import cache
from typing import Any

from profd.client import _hooks, _native
from profd.evidence import REQUEST, STREAMED
from profd.integrations.imports import when_imported
from profd.integrations.patching import Feature

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
App = Callable[[Any, Receive, Send], Awaitable[None]]

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE")
_RANGES = {each: _native.range(REQUEST, args={"method": each}) for each in _METHODS}
_OTHER_METHOD = _native.range(REQUEST, args={"method": "(other)"})
_NO_ROUTE = "(no route)"
_SERVER_ERROR = 500
_is_server_patched = False  # if so, a Middleware that the program adds records nothing


def _route_of(scope: Message, root: str) -> str:
    """The pattern that the framework matched. `root` is the root path from before the routing."""
    route = scope.get("route")
    if "fastapi" in scope:  # its included routers keep their prefixes apart
        route = scope["fastapi"].get("effective_route_context") or route
    pattern = getattr(route, "path", None) or scope.get("path_template")
    if type(pattern) is not str:
        return _NO_ROUTE
    if (mount := scope.get("root_path", "")) == root or hasattr(route, "routes"):
        return pattern
    # A mount's own pattern is gone by now, so its prefix is shown only if no parameter is in it.
    prefix = mount[len(root) :]
    values = scope.get("path_params", {}).values()
    is_literal = "app_root_path" in scope and len(values) == pattern.count("{")
    is_literal = is_literal and not any(str(each) in prefix.split("/") for each in values)
    return (prefix if is_literal else "/…") + pattern


def _has_a_length(headers: Any) -> bool:
    """A response with a length is not a stream, even if a middleware passes it on in parts."""
    if type(headers) is list or type(headers) is tuple:  # an iterator must be left unread
        for header in headers:
            if header[0].lower() == b"content-length":
                return True
    return False


class _Request:
    """One request's range, which follows the messages that the application sends."""

    __slots__ = ("_may_stream", "_root", "_scope", "_send", "range", "status")

    def __init__(self, scope: Any, send: Send) -> None:
        self._scope, self._send, self._root = scope, send, scope.get("root_path", "")
        self.status: int | None = None
        self._may_stream = False
        unopened = _RANGES.get(scope.get("method"), _OTHER_METHOD)._copy()
        self.range: _native.range | None = unopened.__enter__()  # None once it has ended

    async def send(self, message: Message) -> None:
        kind = self.range and message.get("type")
        if kind == "http.response.start":
            self.status = message.get("status")
            if not _has_a_length(message.get("headers")):
                self._set_streamed(True)  # now, since its first part may be long to come
        elif kind == "http.response.body":
            if message.get("more_body"):
                self._may_stream = False
            elif self.status != _SERVER_ERROR:  # a framework sends that before it raises
                self.end(None)
        await self._send(message)

    def _set_streamed(self, may_stream: bool) -> None:
        assert self.range
        self._may_stream = may_stream
        self.range.set(**{STREAMED: may_stream})

    def end(self, error: type[BaseException] | None) -> None:
        if not (opened := self.range):
            return
        if self._may_stream and not error:  # it came in one part after all
            self._set_streamed(False)
        try:
            route = _route_of(self._scope, self._root)
        except (AttributeError, TypeError):  # a framework has its own use for those keys
            route = _NO_ROUTE
        self.range = None
        opened.set(route=route, status=self.status)
        opened.__exit__(error, None, None)


class Middleware:
    """Wraps an ASGI application, as in `app.add_middleware(profd.asgi.Middleware)`.

    Each HTTP request becomes a range named `request`, with the args `method`, `route` and `status`.
    It ends with the response, before any background task. WebSockets and lifespan pass through.
    """

    _is_added_by_profd = False

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_server_patched is not self._is_added_by_profd:
            await self.app(scope, receive, send)
            return
        request = _Request(scope, send)
        try:
            await self.app(scope, receive, request.send)
        except BaseException as error:
            if not request.status and isinstance(error, Exception):
                request.status = _SERVER_ERROR
            request.end(type(error))
            raise
        if request.range:
            request.end(None)


class _AutomaticMiddleware(Middleware):
    """The one that `profctl run --asgi` puts around the server's application."""

    _is_added_by_profd = True


def _wrap(app: App) -> App:
    global _is_server_patched
    _is_server_patched = True
    return _AutomaticMiddleware(app)


def _patch_uvicorn(module: Any, feature: Feature) -> None:
    def loaded(_: None, config: Any) -> None:
        config.loaded_app = _wrap(config.loaded_app)

    feature.patch(module.Config, "load", on_result=loaded)


def _patch_hypercorn(module: Any, feature: Feature) -> None:
    def made(_: None, wrapper: Any, *__: Any, **___: Any) -> None:
        wrapper.app = _wrap(wrapper.app)

    feature.patch(module.ASGIWrapper, "__init__", on_result=made)


@cache
def instrument() -> None:
    if _hooks.is_enabled():
        uvicorn, hypercorn = (Feature("request ranges", name) for name in ("uvicorn", "Hypercorn"))
        when_imported("uvicorn.config", uvicorn, lambda module: _patch_uvicorn(module, uvicorn))
        when_imported(
            "hypercorn.app_wrappers", hypercorn, lambda module: _patch_hypercorn(module, hypercorn)
        )
