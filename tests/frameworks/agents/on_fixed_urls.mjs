// A tool loop for each client that reads no base URL variable. The model's URL is set in code.

import { createGoogleGenerativeAI } from "@ai-sdk/google";
import { jsonSchema, stepCountIs, streamText } from "ai";
import { Ollama } from "ollama";

const [geminiUrl, ollamaUrl] = process.argv.slice(2);
const TOOLS = ["lookup_order", "issue_refund"];
const SCHEMA = { type: "object", properties: { order_id: { type: "string" } } };
const TASK = "Refund order A-1001";

const executedTools = { gemini: [], ollama: [] };
function runTool(client, name) {
  executedTools[client].push(name);
  return "eligible";
}

await streamText({
  model: createGoogleGenerativeAI({ baseURL: `${geminiUrl}/v1beta`, apiKey: "unused" })("m"),
  prompt: TASK,
  tools: Object.fromEntries(TOOLS.map((name) => [name, { inputSchema: jsonSchema(SCHEMA), execute: () => runTool("gemini", name) }])),
  stopWhen: stepCountIs(5),
}).text;

const messages = [{ role: "user", content: TASK }];
const tools = TOOLS.map((name) => ({ type: "function", function: { name, parameters: SCHEMA } }));
while (messages.at(-1).role !== "assistant") {
  const { message } = await new Ollama({ host: ollamaUrl }).chat({ model: "m", messages, tools });
  const names = (message.tool_calls ?? []).map((call) => call.function.name);
  messages.push(message, ...names.map((name) => ({ role: "tool", tool_name: name, content: runTool("ollama", name) })));
}

// A request for another path is not redirected, and a `Request` is.
const body = JSON.stringify({ contents: [{ role: "user", parts: [{ text: TASK }] }] });
await fetch(`${geminiUrl}/v1/models/direct:generateContent`, { method: "POST", body });
await fetch(new Request(`${geminiUrl}/v1beta/models/redirected:generateContent`, { method: "POST", body }));
console.log(JSON.stringify(executedTools));
