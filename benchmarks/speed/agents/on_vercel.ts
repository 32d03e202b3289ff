import { openai } from "@ai-sdk/openai";
import { ToolLoopAgent, tool } from "ai";
import { z } from "zod";

const lookupOrder = tool({
  inputSchema: z.object({ order_id: z.string() }),
  execute: async ({ order_id }) => `Order ${order_id} has shipped.`,
});

export const agent = new ToolLoopAgent({
  model: openai.chat("gpt-4o-mini"),
  instructions: "You answer questions about orders.",
  tools: { lookup_order: lookupOrder },
});
