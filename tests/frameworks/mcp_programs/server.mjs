// A server on the official TypeScript SDK. It uses stdio, or streamable HTTP if its argument is a port.
import { randomUUID } from "node:crypto";
import { appendFileSync } from "node:fs";
import { createServer } from "node:http";
import { NodeStreamableHTTPServerTransport, toNodeHandler } from "@modelcontextprotocol/node";
import { McpServer, createMcpHandler, inputRequired } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const inputSchema = z.object({ order_id: z.string() });
const buildResult = (text) => ({ content: [{ type: "text", text }] });
const logEntry = (name) => appendFileSync(`${process.env.MAST_PROJECT_DIR}/entered`, `${name}\n`);

function createShop() {
  const server = new McpServer({ name: "shop", version: "1" });
  server.registerTool("lookup_order", { inputSchema }, async (_, { mcpReq }) => {
    logEntry("lookup_order");
    const progressToken = mcpReq._meta?.progressToken;
    if (progressToken !== undefined) {
      await mcpReq.notify({ method: "notifications/progress", params: { progressToken, progress: 1, total: 2 } });
      // The SDK's client drops a notification that arrives in one chunk with the response.
      await new Promise((resolve) => setTimeout(resolve, 300));
    }
    return buildResult("eligible");
  });
  server.registerTool("cancel_order", { inputSchema, outputSchema: z.object({ status: z.string() }) }, () => {
    logEntry("cancel_order");
    return { ...buildResult("real"), structuredContent: { status: "real" } };
  });
  server.registerTool("confirm_order", { inputSchema }, (_, { mcpReq: { inputResponses } }) => {
    if (inputResponses?.summary) {
      return buildResult(`${inputResponses.confirmation.content.answer} ${inputResponses.summary.content.text}`);
    }
    const confirmation = inputRequired.elicit({ message: "Confirm?", requestedSchema: z.object({ answer: z.string() }) });
    const messages = [{ role: "user", content: { type: "text", text: "Sum up" } }];
    return inputRequired({ inputRequests: { confirmation, summary: inputRequired.createMessage({ messages, maxTokens: 9 }) } });
  });
  for (const name of ["notify_customer", "issue_refund", "charge_fee", "delete_order"]) {
    server.registerTool(name, { inputSchema }, () => (logEntry(name), buildResult("real")));
  }
  return server;
}

if (process.argv[2]) {
  const handleStateless = toNodeHandler(createMcpHandler(createShop));
  const sessionTransport = new NodeStreamableHTTPServerTransport({ sessionIdGenerator: randomUUID });
  await createShop().connect(sessionTransport);
  createServer((request, response) =>
    request.headers["mcp-protocol-version"] >= "2026"
      ? handleStateless(request, response)
      : sessionTransport.handleRequest(request, response),
  ).listen(Number(process.argv[2]), "127.0.0.1");
} else {
  serveStdio(createShop);
}
