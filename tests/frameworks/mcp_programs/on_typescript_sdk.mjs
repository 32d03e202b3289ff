import { appendFileSync, readFileSync } from "node:fs";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { env } = process;
const logEvent = (kind, text) => appendFileSync(`${env.MAST_PROJECT_DIR}/${kind}`, `${text}\n`);
const client = new Client(
  { name: "desk", version: "1" },
  { capabilities: { elicitation: {}, sampling: {} }, versionNegotiation: { mode: env.MODE } },
);
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { answer: "confirmed" } }));
client.setRequestHandler("sampling/createMessage", () => ({
  role: "assistant",
  model: "m",
  content: { type: "text", text: "sampled" },
}));

function createTransport() {
  if (env.ROUTE === "path") return new StdioClientTransport(JSON.parse(env.SERVER_ENTRY));
  if (env.ROUTE === "config") return new StdioClientTransport(JSON.parse(readFileSync(env.MAST_MCP_CONFIG)).mcpServers.shop);
  return new StreamableHTTPClientTransport(new URL(env.MAST_MCP_SHOP_URL));
}

async function callTool({ name, arguments: text }) {
  logEvent("approved", name);
  const onprogress = ({ progress, total }) => name === "lookup_order" && logEvent("progress", `${progress}/${total}`);
  try {
    const result = await client.callTool({ name, arguments: JSON.parse(text) }, { onprogress });
    if (result.isError) logEvent("handled", name);
    return result.content[0].text;
  } catch (error) {
    logEvent("handled", name);
    return error.message;
  }
}

await client.connect(createTransport());
logEvent("version", client.getNegotiatedProtocolVersion());
const tools = (await client.listTools()).tools.map(({ name, inputSchema }) => ({
  type: "function",
  function: { name, parameters: inputSchema },
}));
const messages = [{ role: "user", content: readFileSync(0, "utf8") }];
do {
  const body = JSON.stringify({ model: "m", messages, tools });
  const response = await fetch(`${env.OPENAI_BASE_URL}/chat/completions`, { method: "POST", body });
  const { message } = (await response.json()).choices[0];
  messages.push(message);
  for (const call of message.tool_calls ?? []) {
    messages.push({ role: "tool", tool_call_id: call.id, content: await callTool(call.function) });
  }
} while (messages.at(-1).role === "tool");
console.log(messages.at(-1).content);
await client.close();
