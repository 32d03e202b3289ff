"""Imports go in one direction, and the pure packages perform no I/O."""

import ast
import subprocess
import sys

import pytest

from mast_ci.cli import COMMANDS
from tests.support.command import MAST_CI, ROOT

PACKAGE = ROOT / "mast_ci"
LAYERS = [
    {"errors", "json_values", "spawn_lock", "visible_text", "wording"},
    {"files", "format_version", "git", "http_client", "taxonomy"},
    {"parsing", "providers", "stats"},
    {"results", "traces"},
    {"config"},
    {"calibration", "gate", "llm", "proxy"},
    {"agents", "evaluators", "insights"},
    {"coverage", "spec"},
    {"control", "reports", "scaffold"},
    {"ci"},
    {"pipeline"},
    {"cli"},
    {"pytest_plugin", "__main__", "__init__"},
]
LAYER_INDEXES = {package: index for index, packages in enumerate(LAYERS) for package in packages}
IO_MODULES = {"os", "sys", "time", "subprocess", "socket", "tempfile", "shutil", "mast_ci.results.store"}


def iter_imports(package):
    for file in [*PACKAGE.glob(f"{package}.py"), *PACKAGE.glob(f"{package}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield file.name, node.module


def test_every_package_has_a_layer():
    packages = {file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in PACKAGE.rglob("*.py")}
    assert packages == set(LAYER_INDEXES)


@pytest.mark.parametrize("package", sorted(LAYER_INDEXES))
def test_package_imports_only_from_lower_layers(package):
    imports = [
        (file, name.split(".")[1]) for file, name in iter_imports(package) if name.startswith("mast_ci.")
    ]
    index = LAYER_INDEXES[package]
    assert [
        (file, other) for file, other in imports if other != package and LAYER_INDEXES[other] >= index
    ] == []


@pytest.mark.parametrize("package", ["gate", "insights", "stats"])
def test_pure_package_imports_no_io_module(package):
    assert [(file, name) for file, name in iter_imports(package) if name in IO_MODULES] == []


@pytest.mark.parametrize(
    ("module", "libraries"),
    [
        ("mast_ci.cli", "pydantic yaml jinja2"),
        ("mast_ci.cli.run", "openai httpx2 aiohttp rich jsonschema google.protobuf"),
        ("mast_ci.cli.judge", "openai httpx2 aiohttp rich jsonschema google.protobuf"),
    ],
)
def test_large_libraries_are_imported_lazily(module, libraries):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not set(loaded.split()) & set(libraries.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_command_loads_in_new_interpreter(command):
    """Most tests run commands with all modules preloaded, which would hide a circular import."""
    process = subprocess.run([*MAST_CI, command, "--help"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
