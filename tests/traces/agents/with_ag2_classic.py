import json
import os

from autogen import AssistantAgent, LLMConfig, UserProxyAgent, register_function

from desk import MODEL, TASK, lookup_order, make_refund_tool

assistant = AssistantAgent("desk", llm_config=LLMConfig({"model": MODEL, "api_type": "openai"}))
user_proxy = UserProxyAgent(
    "user_proxy",
    human_input_mode="NEVER",
    code_execution_config=False,
    is_termination_msg=lambda message: not message.get("tool_calls"),
)
for function in (lookup_order, make_refund_tool()):
    register_function(function, caller=assistant, executor=user_proxy, description=function.__name__)

result = user_proxy.initiate_chat(assistant, message=TASK)
with open(os.environ["MAST_TRACE"], "w") as file:
    json.dump(result.chat_history, file)
