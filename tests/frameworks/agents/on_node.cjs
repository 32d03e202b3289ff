const { randomUUID } = require("node:crypto");
const { readFileSync } = require("node:fs");
const { OpenAI } = require("openai");

const parameters = { type: "object", properties: { order_id: { type: "string" } } };
const tool = (name, run) => ({ type: "function", function: { name, function: run, parse: JSON.parse, parameters } });

new OpenAI().chat.completions
  .runTools({
    model: "gpt-4o-mini",
    stream: Boolean(process.env.STREAM),
    messages: [
      { role: "system", content: process.env.PROMPT ?? "Handle refunds." },
      { role: "user", content: readFileSync(0, "utf8") },
    ],
    tools: [
      tool("lookup_order", ({ order_id }) => ({ order_id, eligible: true })),
      tool("issue_refund", ({ order_id }) => ({ order_id, refund_id: randomUUID() })),
    ],
  })
  .finalContent()
  .then(console.log);
