// The list of rows: its order, its summary line and the scroll position.
//
// A row is an object with `element` and `state`. A result also has `rank`, `report` and `voiceGroup`.
import { cloneTemplate, findElement } from "./dom.js";

const STATE_ORDER = ["running", "done", "failed", "note", "waiting"];
const list = findElement("#list");
const rows = new Set();

let pendingRender = null;

export const hasRow = (row) => rows.has(row);

export const getRows = () => [...rows].sort(compareRows);

// Applies `mutate` and renders once for all calls of the current task. The open result keeps its viewport position.
export function updateList(mutate) {
  if (!pendingRender) {
    const anchor = findElement("li:has(> [open])", list);
    const { top, bottom } = anchor?.getBoundingClientRect() ?? {};
    pendingRender = { anchor: top < innerHeight && bottom > 0 ? anchor : null, anchorTop: top };
    queueMicrotask(renderList);
  }
  mutate(rows);
}

export const addRow = (row) => updateList(() => rows.add(row));

export const removeRow = (row) => updateList(() => rows.delete(row));

export function revealRow({ element }) {
  renderList();
  element.scrollIntoView({ block: element.offsetHeight > innerHeight ? "start" : "nearest" });
}

export function compareRows(first, second) {
  return STATE_ORDER.indexOf(first.state) - STATE_ORDER.indexOf(second.state) || (second.rank ?? 0) - (first.rank ?? 0);
}

function renderList() {
  if (!pendingRender) return;
  const { anchor, anchorTop } = pendingRender;
  pendingRender = null;
  const focusedElement = document.activeElement;
  const focusedIndex = [...list.children].findIndex((element) => element.contains(focusedElement));
  replaceListElements(arrangeElements(getRows()));
  renderSummary();
  markDuplicateNames();
  if (focusedIndex >= 0) restoreFocus(focusedElement, focusedIndex);
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - anchorTop);
}

// Returns the elements in display order. Each voice group is placed at its most suspect member, under a heading.
function arrangeElements(sortedRows) {
  const results = sortedRows.filter((row) => row.state === "done");
  const groups = [...Map.groupBy(results, (row) => row.voiceGroup ?? row).values()];
  const sharedGroups = groups.filter((members) => members.length > 1);
  const singleRows = groups.filter((members) => members.length === 1).flat();
  const hasUngroupedRows = singleRows.length || sortedRows.at(-1) !== results.at(-1);
  const createHeading = (textContent) => ({ element: Object.assign(cloneTemplate("#group-heading"), { textContent }) });
  const arrangedResults = [
    ...sharedGroups.flatMap((members) => [
      createHeading(`${members.length} recordings whose voices sound alike`),
      ...members,
    ]),
    ...(sharedGroups.length && hasUngroupedRows ? [createHeading("Other files")] : []),
    ...singleRows,
  ];
  return sortedRows
    .toSpliced(sortedRows.indexOf(results[0]), results.length, ...arrangedResults)
    .map((row) => row.element);
}

// Moves only the elements that are out of order.
function replaceListElements(elements) {
  for (const element of new Set(list.children).difference(new Set(elements))) element.remove();
  let nextElement = list.firstElementChild;
  for (const element of elements) {
    if (element === nextElement) nextElement = element.nextElementSibling;
    else list.insertBefore(element, nextElement);
  }
}

// A focused element loses the focus when it is moved, hidden or removed.
function restoreFocus(element, rowIndex) {
  const listItems = element.isConnected
    ? [element.closest("#list > li")]
    : [...list.children].slice(Math.max(0, rowIndex - 1));
  const candidates = [element, ...listItems.flatMap((item) => [...item.querySelectorAll("summary, button")])];
  (candidates.find((candidate) => candidate.checkVisibility()) ?? findElement("#choose")).focus({
    preventScroll: true,
  });
}

function renderSummary() {
  const countRows = (...states) => [...rows].filter((row) => states.includes(row.state)).length;
  const isGrouped = findElement(".group-heading", list) !== null;
  const counts = [
    [countRows("done"), isGrouped ? "checked, grouped by voice" : "checked, most suspect first"],
    [countRows("failed"), "not checked"],
    [countRows("running", "waiting"), "to go"],
  ];
  findElement("#summary").textContent = counts
    .filter(([count]) => count)
    .map((parts) => parts.join(" "))
    .join(" · ");
  findElement("#toolbar").hidden = rows.size < 2;
}

function markDuplicateNames() {
  for (const matchingRows of Map.groupBy(rows, (row) => row.path ?? row).values()) {
    for (const { element } of matchingRows) element.classList.toggle("duplicate-name", matchingRows.length > 1);
  }
}
