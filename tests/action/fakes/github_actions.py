"""Fakes of the cache, artifact and setup actions for act. Artifacts are stored on the fake GitHub server."""

import fnmatch
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.request import Request, urlopen

INPUTS = json.loads(os.environ["FAKE_ACTION_INPUTS"])
STORAGE = os.environ["FAKE_ACTION_STORAGE"]
CACHES = Path(os.environ["FAKE_ACTION_CACHES"])
RUN = os.environ["GITHUB_RUN_ID"]


def upload_artifact():
    directory, archive = Path(INPUTS["path"]), io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for file in directory.rglob("*"):
            zip_file.write(file, file.relative_to(directory))
    artifact = json.load(
        urlopen(Request(f"{STORAGE}/runs/{RUN}/{INPUTS['name']}", archive.getvalue(), method="PUT"))
    )
    with Path(os.environ["GITHUB_OUTPUT"]).open("a") as outputs:
        print(
            f"artifact-url=https://github.com/acme/shop/actions/runs/{RUN}/artifacts/{artifact['id']}",
            file=outputs,
        )


def download_artifacts():
    run = INPUTS["run-id"] if INPUTS["github-token"] else RUN
    artifacts = json.load(urlopen(f"{STORAGE}/runs/{run}"))
    prefix, _, suffixes = INPUTS["pattern"].removesuffix("}").partition("{")
    patterns = [prefix + suffix for suffix in suffixes.split(",")]
    matching_artifacts = [
        artifact
        for artifact in artifacts
        if any(fnmatch.fnmatchcase(artifact["name"], pattern) for pattern in patterns)
    ]
    for artifact in matching_artifacts:
        directory = Path(INPUTS["path"], artifact["name"] if len(matching_artifacts) > 1 else "")
        zipfile.ZipFile(io.BytesIO(urlopen(f"{STORAGE}/{artifact['id']}").read())).extractall(directory)


def restore_cache():
    prefix = INPUTS["restore-keys"]
    if entries := sorted(CACHES.glob(f"{prefix}*" if prefix else INPUTS["key"])):
        copy_path(entries[-1], INPUTS["path"])


def save_cache():
    copy_path(INPUTS["path"], CACHES / INPUTS["key"])


def copy_path(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-a", source, target], check=True)


def set_up_toolchain():
    """Put the tests' own Python and uv on PATH, instead of downloading them."""
    directory = Path(os.environ["RUNNER_TEMP"], "toolchain")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "python3").symlink_to(Path(sys.executable).resolve())
    (directory / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    with Path(os.environ["GITHUB_PATH"]).open("a") as path:
        print(directory, file=path)


{
    "toolchain": set_up_toolchain,
    "upload": upload_artifact,
    "download": download_artifacts,
    "restore": restore_cache,
    "save": save_cache,
}[sys.argv[1]]()
