"""The script that starts the fork server in `preloading/`, in the project's interpreter from Python 3.9."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

# mast_ci may not be importable here, and the package's name must not shadow a module of the project.
_PACKAGE_NAME = "_mast_ci_preloading"

if __name__ == "__main__":
    package = sys.modules[_PACKAGE_NAME] = ModuleType(_PACKAGE_NAME)
    package.__path__ = [str(Path(__file__).with_name("preloading"))]
    importlib.import_module(f"{_PACKAGE_NAME}.server").main()
