// A handoff and two concurrent sub-agents. Each result reports its agent's replies.
import { appendFileSync, readFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { ToolLoopAgent, generateText, hasToolCall, tool } from "ai";
import { z } from "zod";

const model = openai("scripted");

async function runAgent(settings, messages) {
  const agent = new ToolLoopAgent({ model, ...settings });
  const result = await agent.generate({ messages });
  for (const part of result.steps.flatMap((step) => step.content)) {
    if (part.type === "text" || part.type === "tool-call") {
      appendFileSync("reported", `${agent.id}|${part.toolName ?? part.text}\n`);
    }
  }
  return result;
}

const read_file = tool({ inputSchema: z.object({ path: z.string() }), execute: () => "def add(a, b): return a + b" });
const buildReviewer = (id) =>
  tool({
    inputSchema: z.object({ input: z.string() }),
    execute: async ({ input }) => {
      const settings = { id, instructions: `You review ${id}.`, tools: { read_file } };
      return (await runAgent(settings, [{ role: "user", content: input }])).text;
    },
  });

const messages = [{ role: "user", content: readFileSync(0, "utf8") }];
await generateText({ model, instructions: "You screen requests.", messages });
const transfer_to_lead = tool({ inputSchema: z.object({}), execute: () => "Transferred." });
const routing = await runAgent(
  { id: "triage", instructions: "You route requests.", tools: { transfer_to_lead }, stopWhen: hasToolCall("transfer_to_lead") },
  messages,
);
const tools = { style: buildReviewer("style"), logic: buildReviewer("logic") };
const lead = { id: "lead", instructions: "You lead the review.", tools };
console.log((await runAgent(lead, [...messages, ...routing.response.messages])).text);
