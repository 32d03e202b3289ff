// The dialog that shows one run next to its reference run, a passed run of the same scenario.

const ORIGIN_LABELS = { control: "of the base, run in this job", baseline: "of the baseline" };
const NO_REFERENCE_NOTES = {
  no_pass: "No run to compare with: these results have no other passed run of this scenario.",
  no_trace: "No run to compare with: no passed run of this scenario has a stored trace.",
};
const MAX_TRIALS_IN_TITLE = 10;
const SCROLLING_KEYS = ["PageDown", "PageUp", "ArrowDown", "ArrowUp", "Home", "End"];

const dialog = getById("run");
/** The open run, the runs that Previous and Next navigate, the key of the visible marker, and the panes. */
let selection = { run: null, navigableRuns: [], markerKey: "", panes: [] };

const formatModeTitle = (id) => [id, modes.get(id)?.name].filter(Boolean).join(" ");

function formatTrialName(run) {
  const qualifiers = [run.variant, run.extra && "extra", run.replayed && "replayed"].filter(Boolean);
  return `trial ${run.trial}${qualifiers.length ? ` (${qualifiers.join(", ")})` : ""}`;
}

/** Returns the cause, the findings by step, then the possible findings. `key` identifies each in the URL. */
function listClaims(run) {
  const findings = (run.findings ?? []).toSorted((a, b) => (a.step ?? Infinity) - (b.step ?? Infinity));
  const possible = (run.possible ?? []).map((claim) => ({ ...claim, possible: true }));
  return [run.cause, ...findings, ...possible]
    .filter(Boolean)
    .map((claim) => ({ ...claim, key: `${claim.mode ?? "cause"}_${claim.step ?? 0}` }));
}

/** Returns the divergences of `run` for one `side`: 0 for the run itself, 1 for its reference. */
function listDivergences(run, side) {
  return (run.divergences ?? []).map(({ kind, sides }, index) => ({
    key: `difference_${index + 1}`,
    step: sides[side].step,
    title: kind === "answer" ? "same calls, another answer" : `${index ? "next" : "first"} call that differs`,
    description: `This run ${sides[side].action}. The other ${sides[1 - side].action}.`,
  }));
}

function formatClaimTitle(claim) {
  if (claim.mode) return `${claim.possible ? "Possible: " : ""}${formatModeTitle(claim.mode)}`;
  return claim.part ? `Cause: ${claim.part.replace("_", " ")}` : "Cause";
}

function renderClaim(claim, withQuote) {
  const [label, hint] = claim.possible
    ? ["Not proven, so it does not count. ", renderProse(report.possibleFindingsHint)]
    : ["Fix: ", claim.fix && renderProse(claim.fix)];
  const details = [
    withQuote && claim.step && `step ${claim.step}`,
    withQuote && claim.agent,
    `by ${claim.source ?? "model"}`,
  ];
  const card = createElement(
    `div.claim.${claim.possible ? "possible" : "failed"}`,
    createElement("b", formatClaimTitle(claim)),
    createElement("span.muted", " ", details.filter(Boolean).join(" · ")),
    claim.reason && createElement("p.claim-reason", renderProse(claim.reason)),
    hint && createElement("p", createElement("b", label), hint),
    withQuote && claim.quote && createElement("pre", createElement("mark", claim.quote)),
  );
  card.dataset.key = claim.key;
  return card;
}

/** Scrolls `pane` to the card of `claim`, with as much of the text before it as still fits. */
function scrollToClaim({ steps, scrollToStep }, claim) {
  scrollToStep(claim.step, ".claim");
  const card = [...steps.querySelectorAll(".claim")].find(({ dataset }) => dataset.key === claim.key);
  const [box, viewport] = [card, steps].map((node) => node.getBoundingClientRect());
  const margin = 8;
  steps.scrollTop += Math.min(box.top - viewport.top - margin, Math.max(0, box.bottom - viewport.bottom + margin));
}

function renderDivergence({ title, description }) {
  return createElement(
    "p.difference",
    createElement("b", title[0].toUpperCase(), title.slice(1), ". "),
    renderProse(description),
  );
}

function renderRunDetails(run, trace) {
  const size = [
    trace && formatCount(trace.length, "step"),
    run.seconds && `${run.seconds} s`,
    run.tokens && formatCount(run.tokens, "token"),
  ];
  const name = [formatTrialName(run), ORIGIN_LABELS[run.origin]].filter(Boolean).join(" ");
  const outcomeNote = run.findings
    ? run.outcome === "passed" && "This run passed, but it shows a failure mode."
    : run.outcome === "failed" &&
      !(run.problem || run.cause) &&
      "Unexplained: no failure mode was proven in this run.";
  return [
    createElement(
      "h3",
      createBadge(run.outcome, run.outcome),
      ` ${name} `,
      createElement("span.muted", size.filter(Boolean).join(" · ")),
    ),
    run.fix && createElement("p.fix", createElement("b", "Fix: "), renderProse(run.fix)),
    run.problem && createElement("p", renderProse(run.problem)),
    outcomeNote && createElement("p.muted", outcomeNote),
    run.noReference && createElement("p.muted.no-reference", NO_REFERENCE_NOTES[run.noReference]),
    run.unchecked && createElement("p.notice", "Not checked: ", renderProse(run.unchecked)),
    run.rubric?.map(({ text, met, reason, quote }) =>
      createElement(
        "p",
        met ? createBadge("met", "passed") : createBadge("not met", "failed"),
        " ",
        createElement("b", text),
        ` ${reason ?? ""} `,
        quote && createElement("q", quote),
      ),
    ),
    run.reviewNotes?.map((note) => createElement("p.notice", `Needs review: ${note}.`)),
    run.retries?.map((reason, index) =>
      createElement("p.muted", `Attempt ${index + 1} was retried: `, renderProse(reason)),
    ),
    run.faults &&
      createElement(
        "p",
        "Injected: ",
        run.faults.map((fault) => createBadge(fault, "undecided")),
      ),
    run.moreFindings &&
      createElement("p.muted", `${formatCount(run.moreFindings, "more finding")} in results.json.`),
  ];
}

function renderWithoutTrace(run, claims, divergences) {
  const traceLocation = run.file
    ? ["This page does not embed the trace. It is stored at ", createElement("code", run.file), "."]
    : "No trace was stored.";
  const steps = renderStepsRegion(
    divergences.slice(0, 1).map(renderDivergence),
    claims.map((claim) => renderClaim(claim, true)),
    createElement("p.muted", traceLocation),
  );
  return { steps, scrollToStep() {} };
}

const DIFF_LINE_CLASSES = { "+": "added", "-": "removed", "@": "muted", "\\": "muted", d: "file" };

function renderWorkspaceDiff(path) {
  const lines = Object.hasOwn(report.workspaceDiffs, path) && report.workspaceDiffs[path];
  const renderLine = (line) => createElement(`span.${DIFF_LINE_CLASSES[line[0]] ?? "plain"}`, line);
  const renderContent = () => {
    if (!lines) return createElement("p.muted", "The diff is stored at ", createElement("code", path), ".");
    if (!lines.length) return createElement("p.muted", "The agent changed no file.");
    return createElement("pre.diff", lines.map(renderLine));
  };
  return createElement("div.aside.workspace", createElement("b", "Changes to the workspace"), renderContent());
}

function createPane(run, divergences) {
  const [trace, claims] = [loadTrace(run), listClaims(run)];
  const { lanes, steps, scrollToStep } = trace
    ? renderTimeline(trace, claims, divergences)
    : renderWithoutTrace(run, claims, divergences);
  const renderJumpButton = (status, { key, step }, title) =>
    createButton(`badge.${status}`, "", () => scrollToMarker(key, run), step && `step ${step} · `, title);
  const workspace = run.workspaceDiff && renderWorkspaceDiff(run.workspaceDiff);
  if (workspace) steps.append(workspace);
  const jumpButtons = [
    divergences[0] && renderJumpButton("divergent", divergences[0], divergences[0].title),
    divergences[1] && createButton("badge.divergent", "", scrollToNextDivergence, "Next difference (n)"),
    claims.map((claim) =>
      renderJumpButton(claim.possible ? "possible" : "failed", claim, formatClaimTitle(claim)),
    ),
    workspace && createButton("badge.divergent", "", () => workspace.scrollIntoView(), "Workspace diff"),
  ];
  const header = createElement(
    "header",
    renderRunDetails(run, trace),
    trace && createElement("div.jumps", jumpButtons),
    lanes,
  );
  return {
    run,
    claims,
    divergences,
    scrollToStep,
    steps,
    node: createElement("section.pane", header, steps),
  };
}

/** Scrolls both panes to the divergence with `key`, or the pane of `run` to the claim with `key`. */
function scrollToMarker(key, run) {
  for (const pane of selection.panes) {
    const divergence = pane.divergences.find((marker) => marker.key === key);
    const claim = pane.run === run && pane.claims.find((marker) => marker.key === key);
    if (divergence) pane.scrollToStep(divergence.step, ".difference");
    else if (claim) scrollToClaim(pane, claim);
  }
  if (run !== selection.run && !key.startsWith("difference_")) return;
  selection.markerKey = key;
  updateUrlHash();
}

function scrollToNextDivergence() {
  const { divergences } = selection.panes[0];
  const index = divergences.findIndex((divergence) => divergence.key === selection.markerKey);
  if (divergences.length) scrollToMarker(divergences[(index + 1) % divergences.length].key, selection.run);
}

/** Scrolls to `requested`, a marker key or a mode. Defaults to the first divergent call, then the cause. */
function scrollToInitialMarker(requested) {
  const { run, claims, divergences } = selection.panes[0];
  const marker =
    [...claims, ...divergences].find(
      ({ key, mode }) => requested && (key === requested || mode === requested),
    ) ?? (run.divergences?.[0].kind === "call" ? divergences[0] : (claims[0] ?? divergences[0]));
  for (const pane of selection.panes) {
    if (pane.divergences[0]) pane.scrollToStep(pane.divergences[0].step, ".difference");
    else if (pane.claims[0]) scrollToClaim(pane, pane.claims[0]);
  }
  if (marker) scrollToMarker(marker.key, run);
}

function renderRunTitle(run) {
  const { id, reproduce, runs } = run.scenario;
  const start = Math.max(
    0,
    Math.min(runs.indexOf(run) - MAX_TRIALS_IN_TITLE / 2, runs.length - MAX_TRIALS_IN_TITLE),
  );
  const trials = runs
    .slice(start, start + MAX_TRIALS_IN_TITLE)
    .map((trial) => Object.assign(renderTrialButton(trial), { ariaCurrent: trial === run }));
  return [
    createElement("span", id),
    runs.length > 1 && createElement("span.trials", trials),
    reproduce && createElement("code", reproduce),
  ].filter(Boolean);
}

function openRun(run, navigableRuns, requested) {
  const reference = run.scenario.references?.[run.referenceIndex];
  const panes = [run, reference]
    .filter(Boolean)
    .map((paneRun, side) => createPane(paneRun, listDivergences(run, side)));
  const position = navigableRuns.indexOf(run);
  const failedOnly = navigableRuns.every(({ outcome }) => outcome === "failed");
  const focusedElement = document.activeElement;
  selection = { run, navigableRuns, markerKey: "", panes };
  getById("run-title").replaceChildren(...renderRunTitle(run));
  getById("position").textContent =
    `${position + 1} of ${navigableRuns.length}${failedOnly ? " failed" : ""}`;
  getById("previous").disabled = position === 0;
  getById("next").disabled = position === navigableRuns.length - 1;
  getById("panes").replaceChildren(...panes.map((pane) => pane.node));
  if (!dialog.open) dialog.showModal();
  getById("panes").scrollLeft = 0;
  if (!focusedElement.matches("#previous:enabled, #next:enabled"))
    panes[0].steps.focus({ preventScroll: true });
  scrollToInitialMarker(requested);
  updateUrlHash();
}

function openAdjacentRun(offset) {
  const run = selection.navigableRuns[selection.navigableRuns.indexOf(selection.run) + offset];
  if (run) openRun(run, selection.navigableRuns, getFilteredMode());
}

getById("previous").addEventListener("click", () => openAdjacentRun(-1));
getById("next").addEventListener("click", () => openAdjacentRun(1));
getById("close").addEventListener("click", () => dialog.close());
addEventListener("keydown", (event) => {
  if (!dialog.open || event.ctrlKey || event.metaKey || event.altKey) return;
  ({ j: () => openAdjacentRun(1), k: () => openAdjacentRun(-1), n: scrollToNextDivergence })[event.key]?.();
  // The default action scrolls the element that has the focus after this handler returns.
  if (SCROLLING_KEYS.includes(event.key)) {
    const focusedPane =
      selection.panes.find((pane) => pane.node.contains(event.target)) ?? selection.panes[0];
    focusedPane.steps.focus({ preventScroll: true });
  }
});
