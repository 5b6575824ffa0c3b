// The toolbar's actions on all rows: grouping by voice, and downloading the table.
import { clearNotice, downloadBlob, showNotice } from "./dom.js";
import { getRows, updateList } from "./list.js";
import { getSettings } from "./settings.js";
import { postJson } from "./upload.js";

const DEBOUNCE_MS = 500;

let debounceTimer;
let abortController;

export function scheduleGrouping() {
  clearTimeout(debounceTimer);
  abortController?.abort();
  debounceTimer = setTimeout(groupRows, DEBOUNCE_MS);
}

// The embeddings live in this tab; the server clusters them and keeps nothing.
async function groupRows() {
  abortController = new AbortController();
  const { signal } = abortController;
  const rows = getSettings().groupVoices ? getRows().filter((row) => row.voiceEmbedding) : [];
  clearNotice(groupRows);
  try {
    const embeddings = rows.map((row) => row.voiceEmbedding);
    const groups = rows.length ? await (await postJson("page/group", embeddings, signal)).json() : [];
    updateList((allRows) => {
      for (const row of allRows) row.voiceGroup = null;
      for (const [index, row] of rows.entries()) row.voiceGroup = groups[index];
    });
  } catch ({ message }) {
    if (!signal.aborted) showNotice(`Couldn't group the recordings by voice: ${message}.`, groupRows);
  }
}

// The server formats the CSV file, as `check --output` does.
export async function downloadTable() {
  clearNotice(downloadTable);
  try {
    const rows = getRows().filter((row) => row.state !== "note");
    const response = await postJson("page/table", rows.map(buildRecord));
    downloadBlob("real-or-clone-results.csv", await response.blob());
  } catch ({ message }) {
    showNotice(`Couldn't make the table: ${message}.`, downloadTable);
  }
}

function buildRecord({ label, report, error, settings, voiceGroup }) {
  if (!report) return { path: label, error: error ?? "not checked yet" };
  const isMatchCurrent = settings.references === getSettings().references;
  return {
    ...report,
    path: label,
    detector: report.detector.fingerprint,
    reference_match: isMatchCurrent ? report.reference_match : null,
    references: isMatchCurrent ? report.references?.join("; ") : null,
    voice_group: voiceGroup,
    chunks: [],
    timeline: [],
  };
}
