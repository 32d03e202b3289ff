import os
from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

from desk import MODEL, TASK

for name, script in {"lookup_order": "echo $1 delivered", "issue_refund": "echo timeout; exit 1"}.items():
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)
model = LitellmModel(model_name=f"openai/{MODEL}", cost_tracking="ignore_errors")
agent = DefaultAgent(model, LocalEnvironment(), system_template="Use bash.", instance_template="{{task}}")

agent.run(TASK)
agent.save(Path(os.environ["MAST_TRACE"]))
