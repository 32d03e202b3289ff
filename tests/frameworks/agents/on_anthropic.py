import sys

from anthropic import Anthropic, beta_tool
from desk import PROMPT, STREAM, issue_refund, lookup_order

runner = Anthropic().beta.messages.tool_runner(
    model="claude",
    max_tokens=99,
    system=PROMPT,
    messages=[{"role": "user", "content": sys.stdin.read()}],
    tools=[beta_tool(lookup_order), beta_tool(issue_refund)],
    stream=STREAM,
)
print(runner.until_done().content[0].text)
