// Renders a trace as a timeline: one lane per agent, followed by the list of steps.

const COLOR_COUNT = 6;
const MAX_LANES = 8;
const COLLAPSE_THRESHOLD = 420;
const QUOTE_CONTEXT_LENGTH = 80;

/** Returns the lane of `step`. In a sub-agent's conversation, a user message comes from the calling agent. */
function getActor(step) {
  if (step.kind === "user") return (step.conversation && step.agent) || "user";
  return step.kind === "system" ? "system" : step.agent || "agent";
}

/** Renders alternating plain and quoted `segments`. A long text starts collapsed to its start or its quotes. */
function renderTextBlock(selector, segments) {
  if (!segments.some(Boolean)) return null;
  const block = createElement(selector);
  const fullText = segments.join("");
  const isLong = fullText.length > COLLAPSE_THRESHOLD || fullText.split("\n").length > 8;
  const toggle = createButton("expand", "", () => renderContent(toggle.ariaExpanded === "true"));
  function renderContent(isCollapsed) {
    const hasQuote = segments.length > 1;
    const nodes = segments.map((segment, index) => {
      if (index % 2) return createElement("mark", segment);
      return isCollapsed && hasQuote ? elideContext(segment, index > 0, index < segments.length - 1) : segment;
    });
    block.replaceChildren(...createElement("div", nodes).childNodes);
    block.classList.toggle("collapsed", isCollapsed && !hasQuote);
    toggle.textContent = isCollapsed ? "Show all" : "Show less";
    toggle.ariaExpanded = !isCollapsed;
  }
  renderContent(isLong);
  return [block, isLong && toggle];
}

/** Keeps only the ends of `text` that touch a quote, so that the quote stays close to its finding. */
function elideContext(text, keepStart, keepEnd) {
  const start = keepStart ? text.slice(0, QUOTE_CONTEXT_LENGTH).split("\n", 2).join("\n") : "";
  const end = keepEnd ? text.slice(-QUOTE_CONTEXT_LENGTH).split("\n").slice(-2).join("\n") : "";
  return start.length + end.length < text.length ? `${start} … ${end}` : text;
}

/** Returns the status class of a step with the given `claims` and `divergences`. */
function getStepStatus(claims, divergences) {
  if (claims.length) return claims.every((claim) => claim.possible) ? "possible" : "failed";
  return divergences.length ? "divergent" : "";
}

const filterByStep = (step, markers) => markers.filter((marker) => marker.step === step.number);

function renderStepsRegion(...children) {
  return Object.assign(createElement("div.steps", children), {
    tabIndex: 0,
    role: "region",
    ariaLabel: "Steps",
  });
}

function renderStep(step, claims, divergences) {
  const badges = [
    createBadge(step.status, "failed"),
    step.injected && createBadge(`injected: ${step.injected}`, "undecided"),
  ];
  const kind = step.call ? "tool call" : step.kind === "reasoning" && "reasoning";
  const { call, text, quoteMatched } = markQuotes(step, claims);
  const status = getStepStatus(claims, divergences);
  return createElement(
    `article.step${status ? `.marked.${status}` : ""}`,
    createElement("span.step-number", step.number),
    createElement(
      "div.step-header",
      createElement("b", getActor(step)),
      kind && createElement("span.muted", kind),
      badges,
    ),
    divergences.map(renderDivergence),
    renderTextBlock("pre.call", call),
    renderTextBlock(step.call ? "pre" : "div.step-text", text),
    claims.map((claim, index) => renderClaim(claim, !quoteMatched[index])),
  );
}

function renderLanes(trace, actors, getStatus, scrollToStep) {
  const lanes = actors.slice(0, MAX_LANES).map((actor) => {
    const ticks = trace.steps
      .filter((step) => getActor(step) === actor)
      .map((step) => {
        const status = getStatus(step) || (step.injected && "undecided");
        const statusClasses = status ? `.marked.${status}` : "";
        const tick = createElement(`i.${step.kind === "tool" ? "tool" : "turn"}${statusClasses}`);
        tick.style.left = `${((step.number - 1) / trace.length) * 100}%`;
        tick.style.width = `${100 / trace.length}%`;
        tick.title = `Step ${step.number}: ${step.call.split("(")[0] || step.kind}`;
        tick.addEventListener("click", () => scrollToStep(step.number, "mark"));
        return tick;
      });
    return applyActorColor(
      createElement("div.lane", createElement("span", actor), createElement("div", ticks)),
      actor,
      actors,
    );
  });
  // Hidden from screen readers, since the step list holds the same information.
  return Object.assign(createElement("div.lanes", lanes), { ariaHidden: "true" });
}

function applyActorColor(node, actor, actors) {
  const agents = actors.filter((name) => name !== "user" && name !== "system");
  const index = agents.indexOf(actor);
  node.style.setProperty("--actor", index < 0 ? "var(--muted)" : `var(--agent-${index % COLOR_COUNT})`);
  return node;
}

function renderTimeline(trace, claims, divergences) {
  const actors = [...new Set(trace.steps.map(getActor))];
  const items = new Map();
  const stepTexts = new Set(trace.steps.map((step) => step.text));
  const renderAside = (label, text) =>
    text &&
    !stepTexts.has(text) &&
    createElement("div.aside", createElement("b", label), renderTextBlock("div.step-text", [text]));
  const renderGap = (stepCount) =>
    stepCount > 0 &&
    createElement("p.gap.muted", `${formatCount(stepCount, "step")} omitted to limit the page size`);
  const list = trace.steps.map((step, index) => {
    const item = renderStep(step, filterByStep(step, claims), filterByStep(step, divergences));
    items.set(step.number, applyActorColor(item, getActor(step), actors));
    return [renderGap(step.number - 1 - (trace.steps[index - 1]?.number ?? 0)), item];
  });
  const claimsWithoutStep = createElement(
    "div",
    claims.filter((claim) => !items.has(claim.step)).map((claim) => renderClaim(claim, true)),
  );
  const ending = [
    renderGap(trace.length - (trace.steps.at(-1)?.number ?? 0)),
    renderAside("Final output", trace.final),
    renderAside("Interrupted", trace.crash),
  ];
  const steps = renderStepsRegion(renderAside("Task", trace.task), list, ending, claimsWithoutStep);
  const getStatus = (step) => getStepStatus(filterByStep(step, claims), filterByStep(step, divergences));

  /** Scrolls to step `number`. In a long step, `selector` matches the element that must be visible. */
  function scrollToStep(number, selector) {
    const item = items.get(number) ?? claimsWithoutStep;
    const getTopOffset = (node) => node.getBoundingClientRect().top - steps.getBoundingClientRect().top;
    const quote = item.querySelector(selector) ?? item;
    // Leave the step before in view, unless that would push the quote out of it.
    steps.scrollTop += Math.max(
      getTopOffset(item) - steps.clientHeight / 5,
      getTopOffset(quote) - steps.clientHeight / 2,
    );
  }
  return { lanes: renderLanes(trace, actors, getStatus, scrollToStep), steps, scrollToStep };
}
