// The heat map, its filters and the URL state.
// Rows are paginated so that a report of 10,000 runs stays responsive.

const ROWS_PER_PAGE = 50;
const MAX_TRIALS_PER_ROW = 24;
const FILTER_NAMES = ["text", "outcome", "mode", "change", "variant"];
const POSSIBLE_PREFIX = "possible ";
const OUTCOME_SYMBOLS = { passed: "✓", failed: "✕", error: "!", unknown: "?" };
const OUTCOME_PREDICATES = {
  failed: (run) => run.outcome === "failed",
  passed: (run) => run.outcome === "passed",
  error: (run) => run.outcome === "error",
  unknown: (run) => run.outcome === "unknown",
  unclassified: (run) => run.outcome === "failed" && !run.findings,
  "passed with a finding": (run) => run.outcome === "passed" && run.findings,
  possible: (run) => run.possible,
  retried: (run) => run.retries,
  "not checked": (run) => run.unchecked,
  "needs review": (run) => run.reviewNotes,
};

const report = JSON.parse(getById("data").textContent);
const modes = new Map(report.modes.map((mode) => [mode.id, mode]));
const allRuns = report.scenarios.flatMap((scenario) =>
  scenario.runs.map((run) => Object.assign(run, { scenario })),
);
const filters = getById("filters").elements;
const columns = [
  ...report.modes.map((mode) => ({
    ...mode,
    filter: "mode",
    predicate: (run) => run.modes?.includes(mode.id),
  })),
  {
    id: "unclassified",
    name: "Failed with no finding",
    filter: "outcome",
    predicate: OUTCOME_PREDICATES.unclassified,
  },
  {
    id: "possible",
    name: "A mode that is not proven",
    filter: "outcome",
    predicate: OUTCOME_PREDICATES.possible,
  },
].filter((column) => allRuns.some(column.predicate));
let rows = [];
let isEditingText = false;

function matchesMode(run, value) {
  if (!value.startsWith(POSSIBLE_PREFIX)) return run.modes?.includes(value);
  return run.possible?.some(({ mode }) => POSSIBLE_PREFIX + mode === value);
}

/** Returns the mode that the filter selects, whether proven or possible. */
const getFilteredMode = () => filters.mode.value.replace(POSSIBLE_PREFIX, "");

function buildFilterPredicate(search) {
  const [, outcome, mode, change, variant] = FILTER_NAMES.map((name) => filters[name].value);
  return (run) =>
    (!outcome || OUTCOME_PREDICATES[outcome](run)) &&
    (!mode || matchesMode(run, mode)) &&
    (!change || run.scenario.change === change) &&
    (!variant || run.variant === variant) &&
    search.matches(run);
}

function renderTrialButton(run) {
  const label = [`${run.scenario.id}, ${formatTrialName(run)}: ${run.outcome}`, ...(run.modes ?? [])].join(
    ", ",
  );
  const markerClasses = `${run.findings ? ".has-finding" : run.possible ? ".has-possible" : ""}${run.extra ? ".extra" : ""}`;
  return createButton(
    `trial.${run.outcome}${markerClasses}`,
    label,
    () => showRun(run),
    OUTCOME_SYMBOLS[run.outcome],
  );
}

/** The heat map is a single tab stop, so its buttons are focused with the arrow keys. */
const removeFromTabOrder = (node) => Object.assign(node, { tabIndex: -1 });

const renderHeatMapTrial = (run) => (run.button = removeFromTabOrder(renderTrialButton(run)));

function renderTrialsCell(runs) {
  const groups = [...new Set(runs.map((run) => run.variant))].map((variant) => {
    const group = renderTrialGroup(runs.filter((run) => run.variant === variant));
    if (variant) group.append(createElement("span.variant", variant));
    return group;
  });
  return createElement("td", groups);
}

function renderTrialGroup(runs) {
  const cell = createElement("div.trials", runs.slice(0, MAX_TRIALS_PER_ROW).map(renderHeatMapTrial));
  const hiddenRuns = runs.slice(MAX_TRIALS_PER_ROW);
  if (hiddenRuns.length) {
    const expandButton = createButton(
      "badge",
      `Show ${formatCount(hiddenRuns.length, "more trial")}`,
      () => {
        const buttons = hiddenRuns.map(renderHeatMapTrial);
        expandButton.replaceWith(...buttons);
        buttons[0].focus();
      },
      `+${hiddenRuns.length}`,
    );
    cell.append(removeFromTabOrder(expandButton));
  }
  return cell;
}

function renderHeatCell(runs, column) {
  const matchingRuns = runs.filter(column.predicate);
  if (!matchingRuns.length) return createElement("td.heat");
  const label = `${formatModeTitle(column.id)} in ${matchingRuns.length} of ${formatCount(runs.length, "run")}`;
  const example = matchingRuns.find((run) => "trace" in run) ?? matchingRuns[0];
  const cell = createButton(
    `cell.${column.filter === "mode" ? "mode" : column.id}`,
    label,
    () => showRun(example, column.id === "possible" ? example.possible[0].mode : column.id),
    createElement("span", `${formatModeTitle(column.id)}: `),
    matchingRuns.length,
  );
  cell.style.setProperty("--proportion", matchingRuns.length / runs.length);
  return createElement("td.heat", removeFromTabOrder(cell));
}

function renderScenarioRow({ scenario, runs }) {
  const status = { "newly failing": "failed", fixed: "passed" }[scenario.change];
  const name = createElement(
    "th",
    removeFromTabOrder(createButton("name", "", () => showMostRelevantRun(runs), scenario.id || "(no name)")),
    scenario.blocks && createBadge("blocks", "failed"),
    createBadge(scenario.change, status),
    scenario.mustPass && createBadge("must pass"),
    scenario.waived && createBadge("waived"),
  );
  name.scope = "row";
  return createElement(
    "tr",
    name,
    renderTrialsCell(runs),
    columns.map((column) => renderHeatCell(runs, column)),
  );
}

function renderTableHead() {
  const cells = columns.map(({ id, name, filter }) => {
    const toggle = () => setFilter(filter, filters[filter].value === id ? "" : id);
    const label = `Filter by ${formatModeTitle(id)}`;
    return createElement(
      "th.heat",
      removeFromTabOrder(createButton("column", label, toggle, createElement("b", id), name)),
    );
  });
  return createElement(
    "thead",
    createElement("tr", createElement("th", "Scenario"), createElement("th", "Trials"), cells),
  );
}

/** Appends rows until `rowCount` are rendered. */
function renderRows(rowCount) {
  const body = getById("heat-map").tBodies[0];
  body.append(...rows.slice(body.rows.length, rowCount).map(renderScenarioRow));
  getById("more").hidden = body.rows.length >= rows.length;
}

function applyFilters() {
  const search = compileSearch(filters.text.value, allRuns);
  const matches = buildFilterPredicate(search);
  rows = report.scenarios
    .map((scenario) => ({ scenario, runs: scenario.runs.filter(matches) }))
    .filter((row) => row.runs.length);
  const runCount = rows.reduce((sum, row) => sum + row.runs.length, 0);
  const extraCount = rows.flatMap((row) => row.runs).filter((run) => run.extra).length;
  const extraNote = extraCount ? `, including ${formatCount(extraCount, "extra trial")}` : "";
  const searchNote = search.isByWords ? " No run contains the phrase, but these contain all its words." : "";
  getById("matches").textContent = runCount
    ? `${formatCount(runCount, "run")} of ${formatCount(rows.length, "scenario")}${extraNote}.${searchNote}`
    : "No run matches.";
  getById("heat-map").tBodies[0].replaceChildren();
  renderRows(ROWS_PER_PAGE);
  getById("heat-map").querySelector("tbody button")?.setAttribute("tabindex", "0");
}

/** Applies the filters as a new history entry. Consecutive edits of the search text share one entry. */
function handleFilterChange(event) {
  const isTextEdit = event?.target === filters.text;
  if (!(isTextEdit && isEditingText)) history.pushState(null, "");
  isEditingText = isTextEdit;
  applyFilters();
  updateUrlHash();
}

function setFilter(name, value) {
  filters[name].value = value;
  handleFilterChange();
}

/** Returns `run` and the runs that match the filters. From a failed run, any outcome means only failed. */
function getNavigableRuns(run) {
  const included = new Set(rows.flatMap((row) => row.runs)).add(run);
  const isFailedOnly = run.outcome === "failed" && !filters.outcome.value;
  return allRuns.filter((other) => included.has(other) && (!isFailedOnly || other.outcome === "failed"));
}

function showRun(run, requested = getFilteredMode()) {
  if (!dialog.open) history.pushState(null, "");
  isEditingText = false;
  openRun(run, getNavigableRuns(run), requested);
}

function showMostRelevantRun(runs) {
  const predicates = [(run) => run.isExample, OUTCOME_PREDICATES.failed, (run) => run.findings, () => true];
  showRun(predicates.map((predicate) => runs.find(predicate)).find(Boolean));
}

function focusTrial(run) {
  const rowIndex = rows.findIndex((row) => row.runs.includes(run));
  if (rowIndex < 0) return;
  renderRows(rowIndex + 1);
  const row = getById("heat-map").tBodies[0].rows[rowIndex];
  if (!row.contains(run.button))
    for (const expandButton of row.querySelectorAll(".trials .badge")) expandButton.click();
  run.button.focus();
}

/** Stores the view state in the URL hash, as in `#run-18&at=FM-3.3_4&outcome=failed`. */
function updateUrlHash() {
  const values = [
    ["at", dialog.open && selection.markerKey],
    ...FILTER_NAMES.map((name) => [name, filters[name].value]),
  ];
  const parts = [
    dialog.open && `run-${allRuns.indexOf(selection.run) + 1}`,
    String(new URLSearchParams(values.filter(([, value]) => value))),
  ];
  const hash = parts.filter(Boolean).join("&");
  history.replaceState(null, "", location.href.split("#")[0] + (hash && `#${hash}`));
}

const getRunFromUrl = () => allRuns[location.hash.match(/^#run-(\d+)/)?.[1] - 1];

function restoreFromUrl() {
  const [run, values] = [getRunFromUrl(), new URLSearchParams(location.hash.slice(1))];
  const changed = FILTER_NAMES.filter((name) => filters[name].value !== (values.get(name) ?? ""));
  for (const name of changed) {
    filters[name].value = values.get(name) ?? "";
    if (filters[name].selectedIndex < 0) filters[name].value = "";
  }
  isEditingText = false;
  if (changed.length) applyFilters();
  if (run) openRun(run, getNavigableRuns(run), values.get("at") ?? getFilteredMode());
  else dialog.close();
}

function addFilterOptions(name, values, label = (value) => value) {
  for (const value of new Set(values.filter(Boolean))) filters[name].add(new Option(label(value), value));
  filters[name].hidden = filters[name].length === 1;
}

addFilterOptions(
  "outcome",
  Object.keys(OUTCOME_PREDICATES).filter((name) => allRuns.some(OUTCOME_PREDICATES[name])),
  (name) => (name === "possible" ? "with a possible finding" : name),
);
addFilterOptions(
  "mode",
  columns.map((column) => column.filter === "mode" && column.id),
  formatModeTitle,
);
addFilterOptions(
  "mode",
  allRuns.flatMap((run) => run.possible?.map(({ mode }) => POSSIBLE_PREFIX + mode) ?? []).toSorted(),
  (value) => `Possible: ${formatModeTitle(value.replace(POSSIBLE_PREFIX, ""))}`,
);
addFilterOptions(
  "change",
  report.scenarios.map((scenario) => scenario.change),
);
addFilterOptions(
  "variant",
  allRuns.map((run) => run.variant),
);

getById("filters").addEventListener("input", handleFilterChange);
getById("filters").addEventListener("submit", (event) => event.preventDefault());
getById("filters").addEventListener("reset", () => setTimeout(handleFilterChange));
getById("more").addEventListener("click", () => {
  const body = getById("heat-map").tBodies[0];
  const renderedCount = body.rows.length;
  renderRows(renderedCount + ROWS_PER_PAGE);
  body.rows[renderedCount].querySelector("button").focus();
});
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  // After a Back navigation, the URL already points to the list.
  if (getRunFromUrl()) history.pushState(null, "");
  updateUrlHash();
  focusTrial(selection.run);
});
addEventListener("popstate", restoreFromUrl);
for (const shortcut of document.querySelectorAll("[data-filter]")) {
  shortcut.addEventListener("click", () => {
    for (const name of FILTER_NAMES) filters[name].value = "";
    if (shortcut.value.endsWith("failing") && allRuns.some(OUTCOME_PREDICATES.failed))
      filters.outcome.value = "failed";
    setFilter(shortcut.dataset.filter, shortcut.value);
    filters[shortcut.dataset.filter].focus();
    getById("explorer").scrollIntoView();
  });
}
for (const name of document.querySelectorAll("[data-scenario]")) {
  const runs = report.scenarios.find((scenario) => scenario.id === name.dataset.scenario)?.runs;
  name.disabled = !runs;
  name.addEventListener("click", () => showMostRelevantRun(runs));
}

getById("heat-map").append(renderTableHead(), createElement("tbody"));
enableArrowKeys(getById("heat-map"));
applyFilters();
restoreFromUrl();
