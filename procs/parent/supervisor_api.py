"""The part of supervisord's XML-RPC interface that lets the stock supervisorctl address our consumers."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from inspect import signature
from typing import Any
from xml.parsers.expat import ExpatError
from xmlrpc.client import Error, Fault, dumps, loads

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from supervisor.datatypes import signal_number
from supervisor.options import VERSION, split_namespec
from supervisor.states import ProcessStates, SupervisorStates
from supervisor.xmlrpc import Faults

from procs.parent.child import Child

_SERVED = "brainztableinator serves status, start, stop, restart, pid, signal, version and shutdown"
_LONGEST_CALL = 2**16
Action = Callable[..., Awaitable[None]]


def _fault(name: str, detail: str = "") -> Fault:
    return Fault(getattr(Faults, name), f"{name}: {detail}" if detail else name)


class SupervisorApi:
    def __init__(
        self, children: dict[str, Child], shut_down: Callable[[], None], ending: asyncio.Event
    ) -> None:
        self._children = dict(sorted(children.items()))
        self._shut_down = shut_down
        self._ending = ending
        self._methods: dict[str, Callable[..., Any]] = {
            "getVersion": lambda: "3.0",
            "getAPIVersion": lambda: "3.0",
            "getSupervisorVersion": lambda: VERSION,
            "getState": lambda: {"statecode": SupervisorStates.RUNNING, "statename": "RUNNING"},
            "getPID": os.getpid,
            "getProcessInfo": lambda name: _info(self._find(name)),
            "getAllProcessInfo": lambda: [_info(child) for child in self._children.values()],
            "shutdown": self._shutdown,
        }
        for verb, action in (("start", _start), ("stop", _stop), ("signal", _signal)):
            self._methods[f"{verb}Process"] = partial(self._on_one, action)
            self._methods[f"{verb}ProcessGroup"] = partial(self._on_group, action)
            self._methods[f"{verb}AllProcesses"] = partial(
                self._on_each, action, list(self._children.values())
            )

    def app(self) -> Starlette:
        return Starlette(
            routes=[Route("/RPC2", self._answer, methods=["POST"])],
            exception_handlers={ClientDisconnect: lambda *_: Response(status_code=400)},
        )

    async def _answer(self, request: Request) -> Response:
        call = b""
        async for part in request.stream():
            if len(call := call + part) > _LONGEST_CALL:
                return Response("too large for an XML-RPC call", 413, {"Connection": "close"})
        try:
            arguments, method = loads(call)
        except Error, ExpatError, ValueError, TypeError:
            return Response("not an XML-RPC call", 400)
        try:
            body = dumps((await self._call(method or "", arguments),), methodresponse=True)
        except Fault as fault:
            body = dumps(fault, methodresponse=True)
        return Response(body, media_type="text/xml")

    async def _call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        if self._ending.is_set():
            raise _fault("SHUTDOWN_STATE")
        if not (method := self._methods.get(name.removeprefix("supervisor."))):
            # Not UNKNOWN_METHOD, for which the client blames the server's configuration.
            raise _fault("NO_FILE" if name.endswith("Log") else "FAILED", _SERVED)
        try:
            signature(method).bind(*arguments)
        except TypeError:
            raise _fault("INCORRECT_PARAMETERS") from None
        result = method(*arguments)
        return await result if asyncio.iscoroutine(result) else result

    def _shutdown(self) -> bool:
        self._shut_down()
        return True

    def _find(self, name: str) -> Child:
        group, process = split_namespec(str(name))
        if group not in self._children or process not in (group, None):
            raise _fault("BAD_NAME", name)
        return self._children[group]

    async def _on_one(self, action: Action, name: str, option: Any = True) -> Any:
        if split_namespec(str(name))[1] is None:
            return await self._on_group(action, name, option)
        await action(self._find(name), option)
        return True

    async def _on_group(self, action: Action, name: str, option: Any = True) -> list[dict[str, Any]]:
        return await self._on_each(action, [self._find(name)], option)

    async def _on_each(
        self, action: Action, children: list[Child], option: Any = True
    ) -> list[dict[str, Any]]:
        async def result_for(child: Child) -> dict[str, Any]:
            status, description = Faults.SUCCESS, "OK"
            try:
                await action(child, option)
            except Fault as fault:
                status, description = fault.faultCode, fault.faultString
            return {"name": child.name, "group": child.name, "status": status, "description": description}

        concerned = [child for child in children if child.active is not (action is _start)]
        return await asyncio.gather(*map(result_for, concerned))


async def _start(child: Child, _wait: bool) -> None:
    if child.active:
        raise _fault("ALREADY_STARTED", child.name)
    child.start()


async def _stop(child: Child, _wait: bool) -> None:
    if not child.active:
        raise _fault("NOT_RUNNING", child.name)
    await child.stop()


async def _signal(child: Child, name: str) -> None:
    try:
        number = signal_number(str(name))
    except ValueError:
        raise _fault("BAD_SIGNAL", name) from None
    if not child.process:
        raise _fault("NOT_RUNNING", child.name)
    child.send(number)


def _info(child: Child) -> dict[str, Any]:
    now, pid, error = time.time(), child.process.pid if child.process else 0, ""
    if pid:
        state = "RUNNING" if child.wanted else "STOPPING"
        description = f"pid {pid}, uptime {timedelta(seconds=int(now - child.start_time))}"
    elif child.active and child.recent_restarts:
        state = "BACKOFF"
        description = error = child.recent_restarts[0].reason
    else:
        state, description = "STOPPED", time.strftime("%b %d %I:%M %p", time.localtime(child.stop_time))
    return {
        "name": child.name,
        "group": child.name,  # which makes the bare name work
        "description": description,
        "state": getattr(ProcessStates, state),
        "statename": state,
        "pid": pid,
        "start": int(child.start_time),
        "stop": int(child.stop_time),
        "now": int(now),
        "spawnerr": error,
        "exitstatus": 0,
        **dict.fromkeys(("logfile", "stdout_logfile", "stderr_logfile"), ""),
    }
