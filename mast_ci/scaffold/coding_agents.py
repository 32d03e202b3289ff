"""Detects a repository of instructions or skills, and selects the coding agent that runs them."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mast_ci.config.skill_evals import EVALS_FILE, SKILL_FILE
from mast_ci.scaffold.detected_agent import DetectedAgent
from mast_ci.scaffold.mcp_detection import is_mcp_file
from mast_ci.scaffold.project import read_text_or_empty

_MAX_SKILL_DEPTH = 5
_MCP_FILE = ".mcp.json"
_SKILL_RESOURCES = ("scripts", "references", "assets")


@dataclass(frozen=True)
class CodingProgram:
    name: str
    command: str | list[str]
    package: str
    """The npm package that installs the program."""
    api_key_variables: tuple[str, ...]
    """The keys that it accepts, of which it needs one."""
    skill_directories: tuple[str, ...]
    """The directories in which it looks for skills. Others are installed in the first."""
    own_files: tuple[str, ...]
    """The files that show that a repository is written for this program."""
    shared_files: tuple[str, ...] = ()


_PROGRAMS = (
    CodingProgram(
        "claude",
        "claude --print --permission-mode acceptEdits",
        "@anthropic-ai/claude-code",
        ("ANTHROPIC_API_KEY",),
        (".claude/skills",),
        ("CLAUDE.md", ".claude/settings.json", ".claude/agents", ".claude/commands", ".claude/rules"),
        ("AGENTS.md", ".claude/hooks"),
    ),
    CodingProgram(
        "opencode",
        "opencode run",
        "opencode-ai",
        ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"),
        (".agents/skills", ".claude/skills", ".opencode/skills"),
        ("opencode.json", "opencode.jsonc", ".opencode/agents", ".opencode/commands", "AGENTS.md"),
        ("CLAUDE.md",),
    ),
    CodingProgram(
        "codex",
        'codex exec --skip-git-repo-check --sandbox workspace-write -c "openai_base_url=$OPENAI_BASE_URL" -',
        "@openai/codex",
        ("CODEX_API_KEY",),
        (".agents/skills",),
        (".codex/config.toml", "AGENTS.md"),
    ),
    CodingProgram(
        "gemini",
        "gemini --approval-mode auto_edit",
        "@google/gemini-cli",
        ("GEMINI_API_KEY",),
        (".agents/skills", ".gemini/skills"),
        ("GEMINI.md", ".gemini/settings.json", ".gemini/commands"),
    ),
)


@dataclass(frozen=True)
class CodingSetup:
    program: CodingProgram
    files: dict[str, str]
    """The path in the workspace for each of the agent's files."""
    evals_files: list[str]
    mcp_file: str

    @property
    def agent(self) -> DetectedAgent:
        description = "a coding agent that follows the instructions"
        return DetectedAgent("command", self.program.command, description, next(iter(self.files)), 0)

    @property
    def api_key_variable(self) -> str:
        return next(filter(os.environ.get, self.program.api_key_variables), self.program.api_key_variables[0])


def detect_coding_setup(directory: Path, command: str | None) -> CodingSetup | None:
    """Return the setup for the instructions and skills in `directory`, for the program in any `command`."""
    skills = _find_skills(directory)

    def list_existing(names: Sequence[str]) -> list[str]:
        return [name for name in names if (directory / name).exists()]

    programs = [program for program in _PROGRAMS if skills or list_existing(program.own_files)]
    if command:
        programs = [
            program for program in programs if re.match(rf"\s*(?:\S*/)?{program.name}(?:\s|$)", command)
        ]
    if not programs:
        return None
    program = max(
        programs, key=lambda item: (bool(shutil.which(item.name)), len(list_existing(item.own_files)))
    )
    files: dict[str, str] = {}
    for skill in skills:
        files |= _map_skill_files(directory, skill, program)
    files |= {name: name for name in list_existing((*program.own_files, *program.shared_files))}
    mcp_file = _MCP_FILE if program.name == "claude" and is_mcp_file(directory, _MCP_FILE) else ""
    files |= {mcp_file: mcp_file} if mcp_file else {}
    return CodingSetup(
        program, files, list_existing([(skill / EVALS_FILE).as_posix() for skill in skills]), mcp_file
    )


def _find_skills(directory: Path) -> list[Path]:
    """Return the relative path of each directory with a SKILL.md. A symlink to a skill is not followed."""
    skills = []
    for parent, subdirectories, names in directory.walk():
        path = parent.relative_to(directory)
        if SKILL_FILE in names and path.as_posix().isprintable():
            skills.append(path)
        is_leaf = SKILL_FILE in names or len(path.parts) >= _MAX_SKILL_DEPTH or "pyvenv.cfg" in names
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not is_leaf and name not in (".git", "node_modules", "fixtures")
        )
    return skills


def _map_skill_files(directory: Path, skill: Path, program: CodingProgram) -> dict[str, str]:
    """Return the paths that install `skill` where `program` finds it."""
    if (parent := skill.parent.as_posix()) in program.skill_directories:
        return {parent: parent}
    if skill.parent.name == "skills" and len(skill.parts) == 2:
        # The whole directory is listed, so that a skill that is added later is installed too.
        return {parent: program.skill_directories[0]}
    text = read_text_or_empty(directory / skill / SKILL_FILE)
    declared_name = re.search(r"""(?m)^name: *["']?([\w-]+)""", text)
    name = declared_name[1] if declared_name else (directory / skill).resolve().name
    target = f"{program.skill_directories[0]}/{name}"
    if skill.parts:
        return {skill.as_posix(): target}
    # The repository is the skill, so its other files, such as mast.yml, are left out.
    resources = sorted(
        entry.name
        for entry in directory.iterdir()
        if entry.name[0] != "." and entry.name not in (SKILL_FILE, EVALS_FILE.parts[0], "node_modules")
        if entry.name in _SKILL_RESOURCES or entry.name + "/" * entry.is_dir() in text
    )
    return {resource: f"{target}/{resource}" for resource in (SKILL_FILE, *resources)}
