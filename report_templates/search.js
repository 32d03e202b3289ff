// The text search over runs and their embedded traces.

/** Separates fields in a run's search text, so that a phrase cannot span two of them. */
const FIELD_SEPARATOR = "\0";

/** Removes case, quotes, JSON escapes and repeated whitespace, in which a pasted message may differ. */
const normalizeSearchText = (text) =>
  text
    .toLowerCase()
    .replace(/\\+[nrt]/g, " ")
    .replace(/["'`“”‘’\\]/g, "")
    .replace(/\s+/g, " ")
    .trim();

function buildSearchText(run) {
  const claimFields = listClaims(run).map((claim) => [
    claim.mode,
    modes.get(claim.mode)?.name,
    claim.agent,
    claim.quote,
    claim.reason,
  ]);
  return [
    run.scenario.id,
    run.scenario.tags,
    run.problem,
    run.unchecked,
    run.retries,
    run.faults,
    run.tools,
    claimFields,
    getTraceTexts(run),
  ]
    .flat(2)
    .join(FIELD_SEPARATOR);
}

const containsText = (run, text) => (run.searchText ??= normalizeSearchText(buildSearchText(run))).includes(text);

/** Matches `query` as a phrase. If it is unquoted and none of `runs` has the phrase, matches all its words. */
function compileSearch(query, runs) {
  const phrase = normalizeSearchText(query);
  const words = phrase.split(" ");
  const isByWords =
    words.length > 1 && !/^\s*["'`“‘]/.test(query) && !runs.some((run) => containsText(run, phrase));
  const terms = isByWords ? words : [phrase].filter(Boolean);
  return { isByWords, matches: (run) => terms.every((term) => containsText(run, term)) };
}
