"""The floor for rules alone: `json.load` and `json.dump` of every trace, on all cores."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def copy_trace(file: Path) -> None:
    with file.open() as source, (Path(sys.argv[2]) / file.name).open("w") as target:
        json.dump(json.load(source), target)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir()
    with ProcessPoolExecutor() as pool:
        list(pool.map(copy_trace, Path(sys.argv[1]).iterdir(), chunksize=100))
