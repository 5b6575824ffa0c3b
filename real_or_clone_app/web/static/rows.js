// Builds the rows that hold the server's responses. File names and error messages are only ever set as text.
import { bindDownload, bindSingleClick, cloneTemplate, findElement } from "./dom.js";
import { removeRow } from "./list.js";
import { bindPlayer } from "./player.js";

const createHtmlBlob = (html) => html && new Blob([html], { type: "text/html" });

// `source` has the `label` to display, the file's `path` and `description`, and `microphoneFile` if it was recorded here.
export function createRow(templateSelector, state, { label, path, description = "", microphoneFile = null }) {
  const element = cloneTemplate(templateSelector);
  const row = { element, state, label, path };
  element.dataset.state = state;
  findElement(".name", element).textContent = label;
  findElement(".file-description", element).textContent = description;
  bindDownload(findElement(".save", element), label, microphoneFile);
  bindSingleClick(findElement(".remove", element), () => {
    if (microphoneFile && !confirm("Delete this recording?")) return;
    removeRow(row);
    row.handleRemove?.();
  });
  return row;
}

export function createResultRow(event, audioByTrack, source) {
  const { report, rank, voice: voiceEmbedding } = event;
  const row = Object.assign(createRow("#result", "done", source), { report, rank, voiceEmbedding });
  const { element } = row;
  const baseName = row.label.split("/").at(-1); // Reports get mailed, and a directory's name may be private.
  element.classList.add(report.verdict);
  // The server renders these from templates that escape whatever comes from the file.
  findElement(".outcome", element).innerHTML = event.summary_html;
  findElement(".finding-container", element).innerHTML = event.finding_html;
  bindDownload(findElement(".report", element), `${baseName}.html`, createHtmlBlob(event.case_report_html));
  bindDownload(
    findElement(".report-with-audio", element),
    `${baseName}.html`,
    createHtmlBlob(event.playable_case_report_html),
  );
  bindDownload(
    findElement(".json", element),
    `${baseName}.json`,
    new Blob([JSON.stringify(report, null, 2)], { type: "application/json" }),
  );
  bindPlayer(findElement("details", element), audioByTrack);
  return row;
}

// A row without a task of its own: an archive member that failed (`failed`), or a count of skipped files (`note`).
export function createMessageRow(state, message, source) {
  const row = createRow("#task", state, source);
  findElement(".status", row.element).textContent = message;
  findElement(".retry", row.element).remove();
  return row;
}
