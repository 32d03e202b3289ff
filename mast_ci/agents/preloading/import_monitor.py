"""Decides, in a fork of the server, whether trials can share an import."""

from __future__ import annotations

import importlib
import importlib.util
import os
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from .interpreter import (
    ALL_NAMES,
    find_and_load,
    import_system,
    is_library_module,
    is_library_path,
    list_process_resources,
    read_variable,
)

_SIDE_EFFECT_EVENTS = frozenset(
    (
        *("_thread.start_new_thread", "_thread.start_joinable_thread", "os.putenv", "os.unsetenv"),
        *("os.chdir", "os.fork", "os.system", "socket.connect", "tempfile.mkdtemp", "tempfile.mkstemp"),
    )
)
_HARMLESS_MODULES = (
    "openai.lib.bedrock",
    "langchain.agents.middleware.internal_call_transformer",
    "opentelemetry.context",
    "langsmith._internal._constants",
    "multiprocessing.process",
    "rich",
    "rich.style",
)
"""Modules that keep a random key or the working directory at import, without an effect on the agent."""
_SYSTEM_DIRECTORIES = ("/usr/lib/", "/usr/share/", "/etc/", "/sys/", "/dev/null", "/proc/cpuinfo")


@dataclass
class PreloadedImport:
    name: str
    is_required: bool
    """Whether the project imported it while loading. A trial that does not must not inherit its effects."""
    packages: set[str] = field(default_factory=set)
    """The top-level packages that it loaded or extended."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The environment variables that it read, with their values."""

    def matches_environment(self, environment: Any) -> bool:
        return all(read_variable(environment, name) == value for name, value in self.variables.items())


class ImportMonitor:
    """Detects imports whose effects would differ between trials, or would not survive a fork."""

    def __init__(self) -> None:
        self.unsafe_modules: set[str] = set()
        self._stack: list[str] = []
        self._variables: dict[str, Any] = {}
        self._trial_variables: set[str] = set()
        self._is_safe = True
        sys.addaudithook(self._audit_event)
        # A library may keep a reference to these, so they stay installed. They do nothing outside an import.
        self._observe_function(os, "getcwd", self._note_directory)
        self._observe_function(os, "urandom", self._note_entropy)
        for name in ("_urandom", *filter(str.islower, random.__all__)):
            self._observe_function(random, name, self._note_entropy)
        random.Random.seed = self._wrap_function(random.Random.seed, self._note_seed)  # type: ignore[method-assign]

    def import_module(self, preloaded: PreloadedImport, trial_variables: set[str]) -> bool:
        """Import and describe `preloaded`. Return whether trials that vary `trial_variables` can share it."""
        self._variables, self._trial_variables = preloaded.variables, trial_variables
        environ_class: Any = type(os.environ)
        get_item, iterate = environ_class.__getitem__, environ_class.__iter__
        known_modules, state = set(sys.modules), self._read_process_state()
        environ_class.__getitem__ = self._wrap_function(get_item, lambda _, name: self._note_variable(name))
        environ_class.__iter__ = self._wrap_function(iterate, lambda _: self._note_variable(ALL_NAMES))
        import_system._find_and_load = self._load_module
        try:
            importlib.import_module(preloaded.name)
        except BaseException:
            self._is_safe = False
        environ_class.__getitem__, environ_class.__iter__ = get_item, iterate
        import_system._find_and_load = find_and_load
        preloaded.packages = {name.partition(".")[0] for name in sys.modules.keys() - known_modules}
        preloaded.variables = {name: read_variable(os.environ, name) for name in self._variables}
        return self._is_safe and state == self._read_process_state()

    def _read_process_state(self) -> object:
        return list_process_resources(), sys.path[:]

    def _load_module(self, name: str, *arguments: Any, **options: Any) -> Any:
        is_new_package = "." not in name and name not in sys.modules
        if name in self.unsafe_modules or (
            is_new_package and importlib.util.find_spec(name) and not is_library_module(name)
        ):
            self._mark_unsafe()
            raise SystemExit
        self._stack.append(name)
        try:
            return find_and_load(name, *arguments, **options)
        finally:
            self._stack.pop()

    def _wrap_function(self, function: Any, observe: Callable[..., None]) -> Any:
        def call_function(*arguments: Any, **options: Any) -> Any:
            if self._stack:
                observe(*arguments)
            return function(*arguments, **options)

        return call_function

    def _observe_function(self, module: ModuleType, name: str, observe: Callable[..., None]) -> None:
        # Like the original, a bound method gets no `self` when a class stores it as an attribute.
        setattr(module, name, self._wrap_function(getattr(module, name), observe).__call__)

    def _mark_unsafe(self) -> None:
        self._is_safe = False
        self.unsafe_modules.update(self._stack)

    def _note_variable(self, name: str | bytes) -> None:
        self._variables[os.fsdecode(name)] = None
        if os.fsdecode(name) in self._trial_variables:
            self._mark_unsafe()

    def _note_seed(self, _generator: object, seed: object = None, *_: object) -> None:
        if seed is None:
            self._note_entropy()

    def _note_entropy(self, *_: object) -> None:
        if not self._is_caller_harmless():
            self._mark_unsafe()

    def _note_directory(self) -> None:
        if not self._is_caller_harmless():
            self._note_variable("PWD")

    def _is_caller_harmless(self) -> bool:
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__") not in _HARMLESS_MODULES:
            frame = None if frame.f_code.co_name == "<module>" else frame.f_back
        return frame is not None

    def _audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._stack:
            return
        if event in _SIDE_EFFECT_EVENTS:
            self._mark_unsafe()
        elif event == "open" and isinstance(arguments[0], (str, bytes, os.PathLike)):
            path = os.fsdecode(arguments[0])
            # importlib.metadata tries to open each entry of sys.path as a zip file.
            if not (
                is_library_path(path)
                or path.startswith(_SYSTEM_DIRECTORIES)
                or ".pyc" in path
                or path in sys.path
            ):
                self._mark_unsafe()
