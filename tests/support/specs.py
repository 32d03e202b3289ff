"""Small valid agent systems in every format, and helpers that run `mast-ci spec` in-process."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from click.testing import CliRunner

from mast_ci.cli import main
from tests.support.command import ROOT, build_clean_environment


@dataclass
class ReviewOutput:
    exit_code: int
    output: str
    output_directory: Path

    @property
    def results(self):
        return json.loads((self.output_directory / "results.json").read_text())

    @property
    def findings(self):
        return self.results["findings"]

    @property
    def rule_severities(self):
        return [(finding["rule"], finding["severity"]) for finding in self.findings]

    @property
    def errors(self):
        return [
            (finding["rule"], Path(finding["file"]).name)
            for finding in self.findings
            if finding["severity"] == "error"
        ]

    def read_report(self, name):
        return (self.output_directory / name).read_text()


def invoke_cli(*arguments, **env):
    """Run the CLI in the working directory, and assert that every finding quotes its source line."""
    environment = dict.fromkeys(os.environ) | build_clean_environment(**env)
    result = CliRunner().invoke(main, list(map(str, arguments)), env=environment, catch_exceptions=False)
    output = ReviewOutput(result.exit_code, result.output, Path("mast-results"))
    if arguments[0] == "spec" and (output.output_directory / "results.json").exists():
        for finding in output.findings:
            line = Path(finding["file"]).read_text("utf-8-sig").split("\n")[finding["line"] - 1]
            assert finding["quote"] and finding["message"] and finding["rewrite"]
            assert line.strip().startswith(finding["quote"]) or "[REDACTED" in finding["quote"]
    return output


def write_files(files, *changes):
    """Write `files` after applying `changes`, which are `(old, new)` pairs whose `old` text must occur."""
    texts = {name: dedent(text).lstrip("\n") for name, text in files.items()}
    for old, new in changes:
        assert any(old in text for text in texts.values()), old
        texts = {name: text.replace(old, new) for name, text in texts.items()}
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def run_review(files, *changes, flags=()):
    write_files(files, *changes)
    return invoke_cli("spec", ".", *flags)


def build_component(kind, **config):
    return {"provider": f"autogen_agentchat.{kind}", "config": config}


def build_assistant(name, **config):
    return build_component("agents.AssistantAgent", name=name, system_message=f"Be the {name}.", **config)


def build_team(kind, *participants, **config):
    serialized = build_component(f"teams.{kind}", participants=participants, **config)
    return {"team.json": json.dumps(serialized, indent="\t")}


NATIVE = {"team.yml": (ROOT / "examples/spec/bug-fixer.yml").read_text()}

SWARM = build_team(
    "Swarm",
    build_assistant("desk", handoffs=[{"target": "refunds", "name": "transfer_to_refunds"}]),
    build_assistant("refunds", handoffs=["desk"]),
    max_turns=12,
)

SWARM_PY = {
    "swarm.py": """
        from autogen_agentchat.agents import AssistantAgent
        from autogen_agentchat.conditions import HandoffTermination, MaxMessageTermination
        from autogen_agentchat.teams import Swarm

        async def main(client):
            desk = AssistantAgent("desk", client, handoffs=["refunds"], system_message="Greet.")
            refunds = AssistantAgent(name="refunds", model_client=client, handoffs=["desk"])
            stop = MaxMessageTermination(20) | HandoffTermination(target="user")
            await Swarm([desk, refunds], termination_condition=stop).run()
    """
}

ADK = {
    "app/root_agent.yaml": """
        agent_class: SequentialAgent
        name: pipeline
        sub_agents:
          - config_path: parts/drafter.yaml
          - config_path: polish.yaml
    """,
    "app/polish.yaml": """
        name: polish
        agent_class: LoopAgent
        max_iterations: 3
        sub_agents:
          - config_path: parts/critic.yaml
    """,
    "app/parts/drafter.yaml": "name: drafter\ninstruction: Draft a reply.\noutput_key: draft\n",
    "app/parts/critic.yaml": """
        name: critic
        instruction: |
          Improve this:
          {draft}
        include_contents: none
        output_key: draft
    """,
}

CREW_YAML = {
    "news/config/agents.yaml": """
        reporter: {role: Reporter, goal: Find the facts, backstory: Curious}
        editor: {role: Editor, goal: Catch mistakes, backstory: Careful}
    """,
    "news/config/tasks.yaml": """
        report:
          description: Report on {topic}
          expected_output: 300 words with 3 sources
          agent: reporter
        edit:
          description: Check each claim
          expected_output: The article, with every claim sourced
          agent: editor
          context:
            - report
    """,
}

CREW = CREW_YAML | {
    "news/crew.py": """
        from crewai import Agent, Crew, Task
        from crewai.project import CrewBase, agent, crew, task

        open("was-run", "w").close()

        @CrewBase
        class News:
            @agent
            def reporter(self):
                return Agent(config=self.agents_config["reporter"])

            @agent
            def editor(self):
                return Agent(config=self.agents_config["editor"])

            @task
            def report(self):
                return Task(config=self.tasks_config["report"])

            @task
            def edit(self):
                return Task(config=self.tasks_config["edit"])

            @crew
            def crew(self):
                return Crew(agents=self.agents, tasks=self.tasks)
    """
}

CHATDEV = {
    "flow.yaml": """
        graph:
          id: flow
          start: [Writer]
          nodes:
            - {id: Writer, type: agent, config: {role: Write.}}
            - {id: Critic, type: agent, config: {role: Find faults.}}
            - {id: Rounds, type: loop_counter, config: {max_iterations: 3}}
          edges:
            - {from: Writer, to: Critic}
            - {from: Critic, to: Rounds}
            - {from: Rounds, to: Writer}
    """
}

OPENAI = {
    "desk.py": """
        from agents import Agent, Runner, handoff

        RULES = "Refund within 30 days."
        refunds = Agent[dict](name="Refunds", instructions=f"Be brief. {RULES}")
        desk = Agent(name="Desk", instructions="Greet.", handoffs=[handoff(agent=refunds)])
        refunds.handoffs.append(desk)
        Runner.run_sync(desk, "Hello", max_turns=12)
    """
}

MARKDOWN = {
    ".claude/agents/lead.md": """
        ---
        name: lead
        description: Use it for large changes. Example: a new feature
        tools: Read, Agent(scout, Explore)
        ---
        Split the work.
    """,
    ".claude/agents/scout.md": "---\nname: scout\ndescription: Finds code\n---\nSearch, then report.\n",
}

PROMPT = {"policy.md": "# Policy\n\nAs a rail agent, you can help users change tickets.\n"}

VALID_SYSTEMS = {
    "own": (NATIVE, ["triager", "coder", "reviewer"]),
    "swarm": (SWARM, ["desk", "refunds"]),
    "swarm.py": (SWARM_PY, ["desk", "refunds"]),
    "adk": (ADK, ["pipeline", "drafter", "polish", "critic"]),
    "crew.yaml": (CREW_YAML, ["reporter", "editor"]),
    "crew": (CREW, ["reporter", "editor"]),
    "chatdev": (CHATDEV, ["Writer", "Critic"]),
    "openai": (OPENAI, ["Refunds", "Desk"]),
    "markdown": (MARKDOWN, ["lead", "scout"]),
    "prompt": (PROMPT, []),
}
