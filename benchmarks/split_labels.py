"""Split the public corpus's labels into a prompt-tuning set and a held-out reporting set.

python benchmarks/split_labels.py CORPUS/labels.jsonl OUTPUT_DIRECTORY
"""

import hashlib
import json
import sys
from pathlib import Path

PASSED_RUNS = {"tune": 12, "report": 40}


def get_label_group(label: dict) -> str | None:
    if label["modes"] is not None:
        return (
            "modes" if label["labelled_by"] == "people" and label["source"] != "mastlint-ag2" else "mastlint"
        )
    if label["step"] is not None:
        return "whowhen" if label["source"].startswith("whowhen") else "agentrx"
    return "passed" if label["source"].startswith("tau") and label["passed"] else None


def compute_sort_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def split_labels(group: str, labels: list[dict]) -> dict[str, list[dict]]:
    """Split `labels` by task, so that no task is in both sets and each source is divided evenly."""
    if group in ("mastlint", "agentrx"):
        return {"report": labels}
    tasks = sorted(
        {(label["source"] if group != "passed" else "", label["task_id"]) for label in labels},
        key=lambda task: (task[0], compute_sort_key(task[1])),
    )
    tuned = {task_id for _, task_id in tasks[::2]}
    labels = sorted(labels, key=lambda label: compute_sort_key(label["trace"]))
    parts = {
        "tune": [label for label in labels if label["task_id"] in tuned],
        "report": [label for label in labels if label["task_id"] not in tuned],
    }
    return {
        split_name: part[: PASSED_RUNS[split_name]] if group == "passed" else part
        for split_name, part in parts.items()
    }


def main(source: Path, output_directory: Path) -> None:
    groups: dict[str | None, list[dict]] = {}
    for label in map(json.loads, source.read_text(encoding="utf-8").splitlines()):
        groups.setdefault(get_label_group(label), []).append(label)
    groups.pop(None)
    output_directory.mkdir(parents=True, exist_ok=True)
    for group, labels in groups.items():
        for split_name, part in split_labels(group, labels).items():
            lines = (
                json.dumps(label | {"trace": str(source.resolve().parent / label["trace"])}) for label in part
            )
            (output_directory / f"{split_name}-{group}.jsonl").write_text(
                "\n".join(lines) + "\n", encoding="utf-8"
            )
            print(f"{split_name}-{group}.jsonl: {len(part)} runs")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
