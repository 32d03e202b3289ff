"""A fake `docker build` and `docker run`, implemented with buildah.

The image `default-base` replaces the Dockerfile's default base. Calls are logged in FAKE_DOCKER_HOME.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ["FAKE_DOCKER_HOME"])
BUILDAH = ["buildah", "--storage-driver=vfs", f"--root={HOME / 'storage'}", f"--runroot={HOME / 'run'}"]


def build_image(arguments):
    settings = [f"--build-arg={setting}" for setting in ["BASE=default-base", *arguments.build_arg]]
    options = ["--pull-never", "--isolation=chroot", "--format=docker", f"--tag={arguments.tag}", *settings]
    return subprocess.call([*BUILDAH, "build", *options, arguments.context])


def run_container(arguments):
    container = subprocess.check_output(
        [*BUILDAH, "from", "--pull-never", arguments.image], text=True
    ).strip()
    settings = [name if "=" in name else f"{name}={os.environ[name]}" for name in arguments.env]
    options = ["--isolation=chroot", f"--user={arguments.user}", f"--workingdir={arguments.workdir}"]
    options += [f"--volume={volume}" for volume in arguments.volume] + [
        f"--env={setting}" for setting in settings
    ]
    try:
        return subprocess.call([*BUILDAH, "run", *options, container, "--", *arguments.command])
    finally:
        subprocess.run([*BUILDAH, "rm", container], stdout=subprocess.DEVNULL, check=True)


def main():
    with (HOME / "calls.jsonl").open("a") as log:
        print(json.dumps(sys.argv[1:]), file=log)
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers(required=True)
    build_parser, run_parser = commands.add_parser("build"), commands.add_parser("run")
    for command, action in ((build_parser, build_image), (run_parser, run_container)):
        command.set_defaults(action=action)
        command.add_argument("--network", choices=["host"], required=True)
    build_parser.add_argument("--tag")
    build_parser.add_argument("--build-arg", action="append", default=[])
    build_parser.add_argument("context")
    for flag in ("--rm", "--init"):
        run_parser.add_argument(flag, action="store_true")
    for flag in ("--user", "--workdir"):
        run_parser.add_argument(flag)
    for flag in ("--volume", "--env"):
        run_parser.add_argument(flag, action="append", default=[])
    run_parser.add_argument("image")
    run_parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    sys.exit(arguments.action(arguments))


if __name__ == "__main__":
    main()
