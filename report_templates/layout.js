// Helpers for every page. The page's own scripts are concatenated after this file into one module.

const UNPRINTABLE = /\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const THEME_KEY = "mast-ci.theme";

const getById = (id) => document.getElementById(id);
const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Creates an element from a `tag.class.class` selector. Strings become text nodes, so no data is ever parsed as HTML. */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.className = classes.join(" ");
  for (const child of children.flat(Infinity).filter(Boolean)) {
    node.append(child instanceof Node ? child : String(child).replace(UNPRINTABLE, ""));
  }
  return node;
}

function createButton(selector, label, onClick, ...children) {
  const node = createElement(`button.${selector}`, children);
  node.type = "button";
  if (label) node.title = node.ariaLabel = label;
  node.addEventListener("click", onClick);
  return node;
}

const createBadge = (text, status = "plain") => text && createElement(`span.badge.${status}`, text);

/** Converts the `backticked` spans of `text` into <code> elements. */
const renderProse = (text = "") =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? createElement("code", part) : part));

/** Returns `callback(localStorage)`, or null if the browser denies storage, as it does in a sandbox. */
function withStorage(callback) {
  try {
    return callback(localStorage);
  } catch {
    return null;
  }
}

const storedTheme = withStorage((storage) => storage.getItem(THEME_KEY));
if (["light", "dark"].includes(storedTheme)) document.documentElement.dataset.theme = storedTheme;

getById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const currentTheme =
    dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  dataset.theme = currentTheme === "dark" ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, dataset.theme));
});

/** Makes `table` a single tab stop. The arrow keys, Home and End move the focus between its buttons. */
function enableArrowKeys(table) {
  const getRowButtons = (row) => [...(row?.querySelectorAll("button") ?? [])];
  table.addEventListener("focusin", ({ target }) => {
    for (const tabStop of table.querySelectorAll("[tabindex='0']")) tabStop.tabIndex = -1;
    target.tabIndex = 0;
  });
  table.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const row = target.closest("tr");
    const buttons = getRowButtons(row);
    const getDistance = (other) =>
      Math.abs(other.getBoundingClientRect().x - target.getBoundingClientRect().x);
    const findNearestButton = (rowOffset) =>
      getRowButtons(table.rows[row.rowIndex + rowOffset]).toSorted(
        (a, b) => getDistance(a) - getDistance(b),
      )[0];
    const findTarget = {
      ArrowLeft: () => buttons[buttons.indexOf(target) - 1],
      ArrowRight: () => buttons[buttons.indexOf(target) + 1],
      ArrowUp: () => findNearestButton(-1),
      ArrowDown: () => findNearestButton(1),
      Home: () => buttons[0],
      End: () => buttons.at(-1),
    }[key];
    if (!findTarget) return;
    event.preventDefault();
    findTarget()?.focus();
  });
}
