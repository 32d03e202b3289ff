// Parses an embedded trace and locates the findings' quotes in it.

const CALL_RESULT_SEPARATOR = " → ";

/** JSON reviver that keeps a number's source text, since a float would alter a long id or `20.0`. */
function preserveNumberSource(key, value, context) {
  const isAltered = typeof value === "number" && context && context.source !== String(value);
  return isAltered ? JSON.rawJSON(context.source) : value;
}

/** Serializes `value` as single-line JSON with the separators that the evaluators use. */
const stringifyOnOneLine = (value) =>
  JSON.stringify(value, null, 1).replace(/,\n */g, ", ").replace(/\n */g, "");

const toText = (value) =>
  typeof value === "string" ? value : value == null ? "" : stringifyOnOneLine(value);

function parseStep(step, index) {
  const content = toText(step.content);
  const call =
    step.call ?? `${step.name}(${step.arguments == null ? "" : stringifyOnOneLine(step.arguments)})`;
  return {
    number: Number(step.number ?? index + 1),
    kind: toText(step.role ?? step.kind),
    agent: toText(step.agent),
    conversation: toText(step.conversation),
    injected: toText(step.injected),
    status: step.failed ? "failed" : step.unanswered && "no result",
    call: step.kind === "tool" ? toText(call) : "",
    text: step.kind === "handoff" ? `handoff to ${step.to}${content && ": "}${content}` : content,
  };
}

/** Returns the parsed trace of `run`, or null if it is not embedded or is malformed. */
function loadTrace(run) {
  if (run?.trace === undefined) return null;
  try {
    const stored = JSON.parse(getById(`trace-${run.trace}`).textContent, preserveNumberSource);
    const [task, final, crash] = [stored.task, stored.final, stored.crash].map(toText);
    return {
      task,
      final,
      crash,
      length: Number(stored.length ?? stored.steps.length),
      steps: stored.steps.map(parseStep),
    };
  } catch {
    return null;
  }
}

/** Returns the searchable texts of a trace, without the system prompt, which would match every run. */
function getTraceTexts(run) {
  const trace = loadTrace(run);
  const steps = trace?.steps.filter((step) => step.kind !== "system") ?? [];
  const stepTexts = steps.flatMap(({ agent, call, text }) => [agent, call ? call + CALL_RESULT_SEPARATOR + text : text]);
  return [...stepTexts, trace?.task, trace?.final, trace?.crash];
}

/** Returns the spans of `quote` in `text`. Whitespace may differ, and an ellipsis matches omitted text. */
function findQuoteSpans(quote, text) {
  const exactIndex = text.indexOf(quote);
  if (exactIndex >= 0) return [[exactIndex, exactIndex + quote.length]];
  let position = 0;
  return quote.split(/…|\.\.\./).flatMap((part) => {
    const words = part.match(/\S+/g)?.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    const match = words && text.slice(position).match(new RegExp(words.join("\\s+")));
    if (!match) return [];
    const start = position + match.index;
    position = start + match[0].length;
    return [[start, position]];
  });
}

/** Splits `text` into alternating plain and quoted segments. `offset` is its start in span coordinates. */
function splitAtSpans(text, spans, offset) {
  const segments = [];
  let position = 0;
  for (const span of spans.toSorted((a, b) => a[0] - b[0])) {
    const [start, end] = [Math.max(span[0] - offset, position), Math.min(span[1] - offset, text.length)];
    if (start < end) {
      segments.push(text.slice(position, start), text.slice(start, end));
      position = end;
    }
  }
  return [...segments, text.slice(position)];
}

/** Segments the call and text of `step`, and reports for each claim whether its quote matched. */
function markQuotes(step, claims) {
  const callPrefix = step.call ? step.call + CALL_RESULT_SEPARATOR : "";
  const spans = claims.map((claim) =>
    claim.quote ? findQuoteSpans(claim.quote, callPrefix + step.text) : [],
  );
  return {
    call: splitAtSpans(step.call, spans.flat(), 0),
    text: splitAtSpans(step.text, spans.flat(), callPrefix.length),
    quoteMatched: spans.map((claimSpans) => claimSpans.length > 0),
  };
}
