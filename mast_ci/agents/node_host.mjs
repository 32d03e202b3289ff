// Loads an agent and runs its turns. The project's own Node.js executes this file.
//
// Only built-in modules are imported, and frameworks are resolved from the agent's file. Each line on stdin
// requests a reply to $MAST_MESSAGES, which is written to the file named by the third argument.

import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import module from "node:module";
import path from "node:path";
import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import { pathToFileURL } from "node:url";

import { enableTypeScript, importFrom } from "./node_loader.mjs";

const ANSWER_KEYS = ["finalOutput", "final_output", "output", "answer", "reply", "response", "content", "text", "message"];
const MESSAGES_NAME = /messages|msgs|history|conversation/i;
const TEXT_NAME = /^(?:input|prompt|text|message|query|question|task|user\w*(?:input|prompt|message|query))$/i;
const SUPPORTED_HINT = "Name a function that takes the text or the messages, or a supported framework's agent.";
const TYPESCRIPT_HINT = "Add `tsx` to devDependencies, or name the compiled file.";

const projectDirectory = process.cwd();
/** The servers to close after the last turn, since an open one keeps the process alive. */
const mcpServers = new Set();

/** Thrown when `agent.node` does not refer to a supported agent. */
class InvalidAgentError extends Error {}

/** Split `file:name` into the absolute file and the export's name, which is optional. */
function parseReference(reference) {
  const [, location, names = "default"] = /^(.*?\.[cm]?[jt]sx?)(?::(.+))?$/s.exec(reference) ?? [];
  const file = path.resolve(projectDirectory, location ?? reference);
  if (!location || !existsSync(file)) {
    const hint = "Use a path relative to mast.yml, and build the project first if the file is compiled.";
    throw new InvalidAgentError(`the file ${location ?? reference} does not exist. ${hint}`);
  }
  return { file, location, names: names.split(".") };
}

async function loadExport(reference) {
  const { file, location, names } = parseReference(reference);
  let value;
  try {
    value = await import(pathToFileURL(file));
  } catch (error) {
    const needsCompiler =
      /^ERR_(?:UNSUPPORTED_TYPESCRIPT_SYNTAX|UNKNOWN_FILE_EXTENSION|NO_TYPESCRIPT)$/.test(error?.code) ||
      (/\.m?ts$/.test(file) && !isCompilerActive && /does not provide an export named/.test(error?.message));
    if (!needsCompiler) throw error;
    throw new InvalidAgentError(`Node.js ${process.version} cannot load ${location}: ${error.message}. ${TYPESCRIPT_HINT}`);
  }
  // The exports of a CommonJS module are the properties of its default export.
  if (value.default?.[names[0]] !== undefined && (!(names[0] in value) || value.default.__esModule)) value = value.default;
  let owner;
  for (const name of names) {
    if (value?.[name] === undefined) {
      const available = Object.keys(value ?? {}).filter((key) => key !== "module.exports");
      const hint = available.length ? `It has: ${available.slice(0, 10).join(", ")}.` : "Export a function or an agent.";
      throw new InvalidAgentError(`${location} has no export '${name}'. ${hint}`);
    }
    [owner, value] = [value, value[name]];
  }
  return { value: await value, owner, file, exportName: names.at(-1) };
}

function toText(value) {
  if (Array.isArray(value) && value.length && value.every((part) => typeof part?.type === "string")) {
    value = value.map((part) => (part.type.endsWith("text") ? part.text : (part.refusal ?? ""))).join("") || value;
  }
  if (value instanceof Uint8Array) return Buffer.from(value).toString();
  if (value instanceof Error) return value.message;
  return value == null || typeof value === "string" ? (value ?? "") : serialize(value);
}

function serialize(value) {
  return JSON.stringify(value, (_, item) => (typeof item === "bigint" ? String(item) : item)) ?? "";
}

function parseArguments(text) {
  try {
    return JSON.parse(text || "{}");
  } catch {
    return text;
  }
}

/** Build a reply from a result of the OpenAI Agents SDK's `run`, whose items have the agents' names. */
async function buildOpenAIAgentsReply(result) {
  if ("completed" in result) {
    for await (const _ of result);
    await result.completed;
  }
  const steps = [];
  const calls = new Map();
  const agents = new Set([result.lastAgent]);
  for (const { type, rawItem, agent, sourceAgent, targetAgent, output } of result.newItems) {
    const step = { agent: (agent ?? sourceAgent)?.name };
    agents.add(agent);
    if (type === "message_output_item") {
      steps.push({ ...step, kind: "message", role: "assistant", content: toText(rawItem.content) });
    } else if (type === "handoff_output_item") {
      steps.push({ ...step, kind: "handoff", to: targetAgent.name });
    } else if (type === "tool_call_item") {
      const call = { ...step, kind: "tool", name: rawItem.name ?? rawItem.type, arguments: parseArguments(rawItem.arguments) };
      calls.set(rawItem.callId, call);
      steps.push(call);
    } else if (type === "tool_call_output_item" && calls.has(rawItem.callId)) {
      calls.get(rawItem.callId).content = toText(output);
    }
  }
  const knownAgents = [...agents].filter(Boolean);
  const tools = knownAgents.some((agent) => agent.mcpServers?.length)
    ? null
    : Object.fromEntries(knownAgents.flatMap((agent) => agent.tools).map((tool) => [tool.name, tool.parameters ?? null]));
  const tokens = result.rawResponses.reduce((sum, response) => sum + (response.usage?.totalTokens ?? 0), 0) || null;
  return { text: toText(result.finalOutput), trace: { version: 1, steps, tools, tokens } };
}

/** Build a reply from a result of the Vercel AI SDK's `generateText` or `streamText`. */
async function buildVercelReply(result) {
  // A stream reports an error as one of its parts, and does not throw it.
  for await (const part of "textStream" in result ? (result.stream ?? result.fullStream) : []) {
    if (part.type === "error") throw part.error;
  }
  const steps = [];
  const calls = new Map();
  let tokens = 0;
  for (const { content, usage } of await result.steps) {
    tokens += usage?.totalTokens ?? 0;
    for (const part of content) {
      if (part.type === "text" && part.text) {
        steps.push({ kind: "message", role: "assistant", content: part.text });
      } else if (part.type === "tool-call") {
        calls.set(part.toolCallId, { kind: "tool", name: part.toolName, arguments: part.input });
        steps.push(calls.get(part.toolCallId));
      } else if (part.type === "tool-result") {
        Object.assign(calls.get(part.toolCallId) ?? {}, { content: toText(part.output) });
      } else if (part.type === "tool-error") {
        Object.assign(calls.get(part.toolCallId) ?? {}, { content: toText(part.error), failed: true });
      }
    }
  }
  return { text: await result.text, trace: { version: 1, steps, tokens: tokens || null } };
}

/** Build a reply from a route handler's `response`: JSON, text, or a message stream of the Vercel AI SDK. */
async function buildResponseReply(response) {
  const body = await response.text();
  if (!response.ok) throw Object.assign(new Error(`The route responded with: ${body}`), { status: response.status });
  if (response.headers.has("x-vercel-ai-data-stream")) {
    const parts = [...body.matchAll(/^([03]):(".*")$/gm)].map(([, code, text]) => ({ code, text: JSON.parse(text) }));
    const errorPart = parts.find(({ code }) => code === "3");
    if (errorPart) throw new Error(errorPart.text);
    return { text: parts.map(({ text }) => text).join("") };
  }
  if (!response.headers.has("x-vercel-ai-ui-message-stream")) {
    return response.headers.get("content-type")?.includes("json") ? buildReply(JSON.parse(body)) : { text: body };
  }
  const steps = [];
  const calls = new Map();
  for (const [, data] of body.matchAll(/^data: *(\{.*)$/gm)) {
    const part = JSON.parse(data);
    if (part.type === "error") throw new Error(part.errorText);
    if (part.type === "text-delta") {
      if (steps.at(-1)?.kind !== "message") steps.push({ kind: "message", role: "assistant", content: "" });
      steps.at(-1).content += part.delta;
    } else if (part.type === "tool-input-available" || part.type === "tool-input-error") {
      calls.set(part.toolCallId, { kind: "tool", name: part.toolName, arguments: part.input });
      steps.push(calls.get(part.toolCallId));
    } else if (part.type === "tool-output-available") {
      Object.assign(calls.get(part.toolCallId) ?? {}, { content: toText(part.output) });
    } else if (part.type === "tool-output-error") {
      Object.assign(calls.get(part.toolCallId) ?? {}, { content: part.errorText, failed: true });
    }
  }
  return { text: steps.at(-1)?.kind === "message" ? steps.at(-1).content : "", trace: { version: 1, steps } };
}

/** Build the request that the Vercel AI SDK's `useChat` sends to a route handler. */
function buildChatRequest(messages, context) {
  const chatMessages = messages.map(({ role, content }, index) => ({ id: String(index), role, content, parts: [{ type: "text", text: content }] }));
  const body = serialize({ id: process.env.MAST_RUN_ID, ...context, messages: chatMessages });
  return new Request("http://localhost/api/chat", { method: "POST", headers: { "content-type": "application/json" }, body });
}

/** Extract the answer's text, and any trace, from a framework's result or a function's return value. */
async function buildReply(result) {
  if (typeof result !== "object" || result === null || result instanceof Uint8Array) return { text: toText(result) };
  if ("newItems" in result && "rawResponses" in result) return buildOpenAIAgentsReply(result);
  if ("steps" in result && "finishReason" in result && "text" in result) {
    // Before version 5 of the SDK, a step has no `content`.
    if ("content" in result) return buildVercelReply(result);
    await result.consumeStream?.();
    return { text: await result.text };
  }
  if (result instanceof Response) return buildResponseReply(result);
  if (result[Symbol.asyncIterator] || (result[Symbol.iterator] && result.next)) {
    const chunks = [];
    for await (const chunk of result) chunks.push(chunk instanceof Uint8Array ? chunk : Buffer.from((await buildReply(chunk)).text));
    return { text: Buffer.concat(chunks).toString() };
  }
  const messages = Array.isArray(result) ? result : result.messages;
  const lastMessage = Array.isArray(messages) ? messages.at(-1) : undefined;
  const role = lastMessage?.role ?? lastMessage?.type;
  const { trace = ["assistant", "tool", "user"].includes(role) ? messages : undefined, ...fields } = result;
  let answer = ANSWER_KEYS.map((key) => result[key]).find((value) => typeof value === "string");
  // A user message is not an answer.
  if (["user", "human"].includes(role)) answer ??= "";
  if (["assistant", "ai", "tool"].includes(role)) answer ??= lastMessage.content ?? "";
  return { text: toText(answer ?? (Array.isArray(result) ? result : fields)), trace };
}

/** Return the source of the first parameter of `callable`, without its default value. */
function getFirstParameter(callable) {
  const source = Function.prototype.toString.call(callable).replace(/\/\*.*?\*\/|\/\/.*?$/gms, "");
  const match = /^(?:async\s+)?([\w$]+)\s*=>/.exec(source) ?? /\(\s*(\{[^}]*\}|(?:\.\.\.)?[\w$]*)/.exec(source);
  return match?.[1] ?? "";
}

/** Return a function that builds the argument for `parameter` from the messages and the context. */
function createArgumentBuilder(parameter) {
  const getText = (messages) => messages.at(-1).content;
  if (!parameter.startsWith("{")) return MESSAGES_NAME.test(parameter) ? (messages) => messages : getText;
  const keys = parameter.slice(1, -1).split(",").map((property) => /[\w$]*/.exec(property.trim())[0]);
  const [textKey, messagesKey] = [TEXT_NAME, MESSAGES_NAME].map((pattern) => keys.find((key) => pattern.test(key)));
  if (!textKey && !messagesKey) {
    throw new InvalidAgentError(`the function's parameter has no property such as \`prompt\` or \`messages\`. ${SUPPORTED_HINT}`);
  }
  return (messages, context) => ({
    ...context,
    ...(textKey && { [textKey]: getText(messages) }),
    ...(messagesKey && { [messagesKey]: textKey ? messages.slice(0, -1) : messages }),
  });
}

async function buildContext(setting) {
  const instantiate = async (reference) => {
    const { value, owner } = await loadExport(reference);
    return typeof value === "function" ? callOrConstruct(value, owner) : value;
  };
  if (setting === null) return undefined;
  if (typeof setting === "string") return instantiate(setting);
  const context = {};
  for (const [name, value] of Object.entries(setting)) {
    context[name] = Object.keys(value ?? {}).join() === "from" ? await instantiate(value.from) : value;
  }
  return context;
}

function isClass(callable) {
  return /^class\b/.test(Function.prototype.toString.call(callable));
}

function callOrConstruct(callable, owner) {
  return isClass(callable) ? new callable() : callable.call(owner);
}

/** Connect the MCP servers of an OpenAI Agents SDK agent and its handoffs, which its own `main` would connect. */
async function connectMcpServers(entryAgent) {
  const agents = new Set([entryAgent]);
  for (const agent of agents) {
    for (const handoff of agent.handoffs ?? []) agents.add(handoff.agent ?? handoff);
    for (const server of agent.mcpServers ?? []) {
      if (mcpServers.has(server)) continue;
      mcpServers.add(server);
      // The SDK has no public state of the connection, but `listTools` rejects without one.
      await server.listTools().catch(() => server.connect());
    }
  }
}

/** Return a function from the messages to a reply. It keeps a framework's state as the framework documents. */
async function createTurnHandler({ value: agent, owner, file, exportName }, context, mayBuild = true) {
  if (Array.isArray(agent?.handoffs) && typeof agent.asTool === "function") {
    // Importing the package also sets the default model provider.
    const { run } = await importFrom(file, "@openai/agents");
    await connectMcpServers(agent);
    let result;
    return async (messages) => {
      const input = [...(result?.history ?? []), messages.at(-1)];
      result = await run(result?.lastAgent ?? agent, input, { context });
      return buildReply(result);
    };
  }
  if (agent?.lg_is_pregel || agent?.graph?.lg_is_pregel) {
    const options = { configurable: { thread_id: process.env.MAST_RUN_ID }, context };
    let history = [];
    return async (messages) => {
      // A graph with a checkpointer restores its own history.
      const input = [...((agent.graph ?? agent).checkpointer ? [] : history), messages.at(-1)];
      const state = await agent.invoke({ messages: input }, options);
      if (!state?.messages) throw new InvalidAgentError("the graph's state has no `messages`. Name a function that invokes the graph.");
      const trace = state.messages.slice(history.length);
      history = state.messages;
      return buildReply({ messages: history, trace });
    };
  }
  if (typeof agent?.generate === "function" && typeof agent.getInstructions === "function") {
    const history = [];
    return async (messages) => {
      history.push(messages.at(-1));
      const result = await agent.generate([...history]);
      if (result.error) throw result.error;
      history.push(...result.response.messages);
      return { text: result.text };
    };
  }
  if (typeof agent?.generate === "function" && typeof agent.stream === "function" && "tools" in agent) {
    const history = [];
    return async (messages) => {
      history.push(messages.at(-1));
      const result = await agent.generate({ messages: [...history], ...(context && { options: context }) });
      history.push(...(result.responseMessages ?? result.response.messages));
      return buildReply(result);
    };
  }
  if (typeof agent !== "function") {
    throw new InvalidAgentError(`the export of type ${agent?.constructor?.name ?? typeof agent} is not callable. ${SUPPORTED_HINT}`);
  }
  if (exportName === "POST") return async (messages) => buildReply(await agent(buildChatRequest(messages, context)));
  const parameter = getFirstParameter(agent);
  const isBound = agent.name.startsWith("bound ");
  if (isClass(agent) || (!parameter && !isBound)) {
    if (!mayBuild) throw new InvalidAgentError(`the function has no parameter. ${SUPPORTED_HINT}`);
    return createTurnHandler({ value: await callOrConstruct(agent, owner), file }, context, false);
  }
  const buildArgument = createArgumentBuilder(parameter);
  return async (messages) => buildReply(await agent.call(owner, buildArgument(messages, context), ...(context ? [context] : [])));
}

function writeReply(file, reply) {
  writeFileSync(`${file}.draft`, serialize(reply));
  renameSync(`${file}.draft`, file);
}

/** Print the stack, then a one-line summary, since the log's last line classifies the failure, and exit. */
function exitWithError(error) {
  let summary = `Uncaught ${toText(error)}`;
  if (error instanceof Error) {
    const name = error.name === "Error" ? error.constructor.name : error.name;
    const status = [error, error.lastError, error.cause].map((item) => item?.statusCode ?? item?.status).find(Number.isInteger);
    summary = `${name}: ${error.message.split("\nRequire stack:")[0]}${status ? ` (status ${status})` : ""}`;
  }
  process.stderr.write(`${error?.stack ?? ""}\n${summary.replace(/\s*\n\s*/g, " ")}\n`, () => process.exit(1));
}

const [reference, contextSetting, replyFile, workingDirectory] = process.argv.splice(2);
const requests = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
// Replace stdin, so that an agent that reads it cannot consume the turn requests.
Object.defineProperty(process, "stdin", { value: Readable.from([]), configurable: true });
// The cache is keyed by each file's content, so it carries no state between trials or sides.
module.enableCompileCache?.();
process.on("uncaughtException", (error) => process.listenerCount("uncaughtException") > 1 || exitWithError(error));
let isCompilerActive = false;
try {
  isCompilerActive = await enableTypeScript(parseReference(reference).file);
  process.chdir(workingDirectory);
  process.env.PWD = workingDirectory;
  let handleTurn;
  let turnNumber = 0;
  for await (const _ of requests) {
    process.env.MAST_TURN = String(++turnNumber);
    handleTurn ??= await createTurnHandler(await loadExport(reference), await buildContext(JSON.parse(contextSetting)));
    writeReply(replyFile, await handleTurn(JSON.parse(readFileSync(process.env.MAST_MESSAGES, "utf8"))));
    if (turnNumber === 1) module.flushCompileCache?.();
  }
  await Promise.allSettled([...mcpServers].map((server) => server.close()));
} catch (error) {
  if (error instanceof InvalidAgentError) {
    writeReply(replyFile, { invalid_agent: error.message });
    process.exit();
  }
  exitWithError(error);
}
