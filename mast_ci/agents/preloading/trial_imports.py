"""Observes the imports of a trial: the first one reports them, and later ones validate them."""

from __future__ import annotations

import atexit
import builtins
import gc
import os
import re
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from .import_monitor import PreloadedImport
from .interpreter import (
    ALL_NAMES,
    HOST_SCRIPT,
    find_and_load,
    import_system,
    is_library_module,
    is_library_path,
    standard_directories,
)
from .messages import send_message
from .schemas import list_built_schemas


class ImportReporter:
    """Runs in the first trial, and sends the server the name of each library module that it imports."""

    def __init__(self, channel: socket.socket, project_package: str) -> None:
        self._channel = channel
        self._project_package = project_package
        self._initial_environment = dict(os.environ)
        self._thread_state = threading.local()
        self._is_loading = self._is_active = True
        import_system._find_and_load = self._load_module
        self._save_namespaces()
        sys.addaudithook(self._audit_event)

    def finish_loading(self) -> None:
        self._is_loading = False
        send_message(self._channel, event="loaded")
        atexit.register(self._report_caches)

    def _report_caches(self) -> None:
        """Name the schemas and regular expressions that this trial compiled, so later ones need not."""
        with suppress(Exception):
            patterns = [key[1:] for key in vars(re)["_cache"].copy() if key[0] is str]
            schemas = list_built_schemas() if self._is_active else []
            send_message(self._channel, event="caches", schemas=schemas, patterns=patterns)

    def _audit_event(self, event: str, _: object) -> None:
        if event == "socket.connect" and not self._is_loading:
            send_message(self._channel, event="ready")

    def _load_module(self, name: str, *arguments: Any, **options: Any) -> Any:
        if (
            not self._is_active
            or getattr(self._thread_state, "is_importing", False)
            or name in sys.modules
            or name.partition(".")[0] == self._project_package
            or not is_library_module(name)
        ):
            return find_and_load(name, *arguments, **options)
        self._thread_state.is_importing, was_collecting = True, gc.isenabled()
        # The other trials wait for this one, and an import creates many objects but little garbage.
        gc.disable()
        try:
            self._report_import(name)
            return find_and_load(name, *arguments, **options)
        finally:
            self._thread_state.is_importing = False
            self._save_namespaces()
            if was_collecting:
                gc.enable()

    def _report_import(self, name: str) -> None:
        if self._is_patched():
            # Later imports may bind the patched objects, which the server does not have.
            self._is_active = False
            send_message(self._channel, event="ready")
            return
        frame: Any = sys._getframe(2)
        while frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        file = frame.f_code.co_filename
        is_from_project = not (is_library_path(file) or file == str(HOST_SCRIPT))
        # What the project imports during a turn may depend on the scenario.
        if self._is_loading or not is_from_project:
            changes = self._initial_environment.items() ^ dict(os.environ).items()
            changed_names = [variable for variable, _ in changes]
            if self._initial_environment.keys() != os.environ.keys():
                changed_names.append(ALL_NAMES)
            send_message(
                self._channel,
                event="import",
                name=name,
                is_required=is_from_project,
                path=list(map(str, sys.path)),
                variables=changed_names,
            )

    def _save_namespaces(self) -> None:
        self._import_hooks, self._module_names = sys.meta_path[:], set(sys.modules)
        self._namespaces = {
            name: (module, vars(module).copy())
            for name, module in sys.modules.copy().items()
            if type(module) is ModuleType and name != "__main__"
            if is_library_path(vars(module).get("__file__") or standard_directories[0])
        }

    def _is_patched(self) -> bool:
        """Return whether a library's module, function or class was replaced since the previous import."""
        for name, module in sys.modules.copy().items():
            if name in self._namespaces:
                original, namespace = self._namespaces[name]
                current = vars(original)
                if module is not original or any(
                    current.get(key) is not value and callable(value) for key, value in namespace.items()
                ):
                    return True
            elif name not in self._module_names and getattr(module, "__name__", None) != name:
                return True
        return sys.meta_path != self._import_hooks


class PreloadValidator:
    """Runs in later trials while the agent loads, and calls `restart` if the preloaded state is wrong."""

    def __init__(self, imports: list[PreloadedImport], restart: Callable[[], NoReturn]) -> None:
        self._imports = imports
        self._unchecked_imports = imports[:]
        self._restart = restart
        self._imported_packages: set[str] = set()
        self._import_function = builtins.__import__
        self._is_loading = True
        builtins.__import__ = self._import_name
        import_system._find_and_load = self._load_module

    def finish_loading(self) -> None:
        self._is_loading = False
        import_system._find_and_load = find_and_load
        if builtins.__import__ == self._import_name:
            builtins.__import__ = self._import_function
        self._check_variables(len(self._unchecked_imports))
        required_packages = {item.name.partition(".")[0] for item in self._imports if item.is_required}
        if not required_packages <= self._imported_packages or self._has_shadowed_package():
            self._restart()

    def _import_name(self, name: str, *arguments: Any, **options: Any) -> Any:
        self._note_import(name)
        return self._import_function(name, *arguments, **options)

    def _load_module(self, name: str, *arguments: Any, **options: Any) -> Any:
        self._note_import(name)
        return find_and_load(name, *arguments, **options)

    def _note_import(self, name: str) -> None:
        package = name.partition(".")[0]
        if self._is_loading and package not in self._imported_packages:
            self._imported_packages.add(package)
            counts = (n for n, item in enumerate(self._unchecked_imports, 1) if package in item.packages)
            self._check_variables(next(counts, 0))

    def _check_variables(self, import_count: int) -> None:
        if not all(item.matches_environment(os.environ) for item in self._unchecked_imports[:import_count]):
            self._restart()
        del self._unchecked_imports[:import_count]

    def _has_shadowed_package(self) -> bool:
        """Return whether a module of the project has the name of a preloaded package, and precedes it."""
        packages = {package for item in self._imports for package in item.packages}
        for entry in sys.path:
            if is_library_path(str(entry)):
                break
            with suppress(OSError):
                for path in Path(entry).iterdir():
                    if path.stem in packages and (path.suffix == ".py" or (path / "__init__.py").exists()):
                        return True
        return False
