// The check of one file, and the queue of checks. A task keeps its file, so that it can run again.
import { bindSingleClick, clearNotice, findElement, formatDuration, showNotice } from "./dom.js";
import { addRow, compareRows, hasRow, removeRow, revealRow, updateList } from "./list.js";
import { createMessageRow, createResultRow, createRow } from "./rows.js";
import { getSettings, isOutdated } from "./settings.js";
import { scheduleGrouping } from "./toolbar.js";
import { requireDuration, requireReadable, requireSize, uploadFile } from "./upload.js";

// Browsers allow six connections to a host, and the page needs some for its other requests.
const MAX_CONCURRENCY = 3;
const tasks = new Set();
const queue = new Set();
const labelCounts = new Map();

let runningCount = 0;
let followedTask = null; // The only task that may scroll the page: the last one that the user added by itself.

export function followTask(task) {
  followedTask = task;
  task?.reveal();
}

export function rerunOutdatedTasks() {
  followTask(null);
  for (const task of tasks) task.rerunIfOutdated();
}

function startNextTask() {
  const [task] = queue;
  if (!task || runningCount >= MAX_CONCURRENCY) return;
  queue.delete(task);
  runningCount += 1;
  task.run().finally(() => {
    runningCount -= 1;
    startNextTask();
  });
}

function createUniqueLabel(name) {
  const count = (labelCounts.get(name) ?? 0) + 1;
  labelCounts.set(name, count);
  return count > 1 ? `${name} (${count})` : name;
}

function describeFile({ size, lastModified }) {
  const date = new Date(lastModified).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
  return `${Math.ceil(size / 1000).toLocaleString("en")} kB, modified ${date}`;
}

// All files of a dropped directory that are not audio share one row.
export function countSkippedFile(directory) {
  directory.skippedCount = (directory.skippedCount ?? 0) + 1;
  removeRow(directory.noteRow);
  directory.noteRow = createMessageRow("note", describeSkippedFiles(directory.skippedCount), { label: directory.name });
  addRow(directory.noteRow);
}

const describeSkippedFiles = (count) => `Files in it that were hidden or not audio: ${count.toLocaleString("en")}.`;

export class CheckTask {
  #source;
  #getFile;
  #directory;
  #statusRow;
  #outputRows = []; // One for a recording, or one for each recording in an archive, in the server's order.
  #abortController;
  #isDurationChecked = false;
  #settings; // This and the following fields belong to the current attempt.
  #outputCount;
  #playbackChunks;

  // Takes `file`, or `getFile` to fetch it. A file from the microphone exists nowhere else, so its rows can save it.
  constructor({ file, path = file.name, getFile = async () => file, directory = null, isFromMicrophone = false }) {
    const microphoneFile = isFromMicrophone ? file : null;
    this.#source = { path, label: createUniqueLabel(path), description: file && describeFile(file), microphoneFile };
    this.#getFile = getFile;
    this.#directory = directory;
    this.#statusRow = createRow("#task", "waiting", this.#source);
    this.#statusRow.handleRemove = () => this.#handleRemove();
    bindSingleClick(findElement(".stop", this.#statusRow.element), () => this.#stop());
    bindSingleClick(findElement(".retry", this.#statusRow.element), () => this.enqueue());
  }

  get visibleRows() {
    return [this.#statusRow, ...this.#outputRows].filter(hasRow);
  }

  enqueue() {
    clearNotice(this);
    this.#setState("waiting", "Waiting…");
    tasks.add(this);
    queue.add(this);
    startNextTask();
  }

  rerunIfOutdated() {
    if (!this.#settings) return;
    const { references } = getSettings();
    const resultRows = this.#outputRows.filter((row) => hasRow(row) && row.report);
    updateList(() => {
      for (const row of resultRows) row.element.classList.toggle("stale-match", row.settings.references !== references);
    });
    const isRunning = hasRow(this.#statusRow) && this.#statusRow.state === "running";
    if (isRunning ? isOutdated(this.#settings) : resultRows.some((row) => isOutdated(row.settings))) {
      this.#abortController.abort();
      this.enqueue();
    }
  }

  reveal() {
    const [row] = hasRow(this.#statusRow) ? [this.#statusRow] : this.visibleRows.sort(compareRows);
    if (!row) return;
    if (row.report && this.#outputRows.length === 1) findElement("details", row.element).open = true;
    revealRow(row);
  }

  async run() {
    this.#abortController = new AbortController();
    const { signal } = this.#abortController;
    this.#settings = getSettings();
    this.#outputCount = 0;
    this.#playbackChunks = [];
    this.#setState("running", "Starting…");
    try {
      const { skipped_count: skippedCount } = await this.#upload(signal);
      removeRow(this.#statusRow);
      if (skippedCount && this.#outputCount) {
        this.#addOutputRow(this.#source.path, ({ label }) =>
          createMessageRow("note", describeSkippedFiles(skippedCount), { label }),
        );
      } else if (skippedCount && this.#directory) {
        countSkippedFile(this.#directory);
      }
    } catch ({ message }) {
      if (signal.aborted) return;
      this.#setState("failed", `Couldn't check it: ${message}.`, message);
      if (this !== followedTask) showNotice(`Couldn't check “${this.#source.label}”: ${message}.`, this);
    }
    if (this === followedTask) this.reveal();
  }

  async #upload(signal) {
    const { references, groupVoices } = this.#settings;
    const file = await this.#getFile(signal);
    const requireReadableFiles = () => Promise.all([file, ...references].map(requireReadable));
    await requireReadableFiles();
    requireSize(file);
    if (!this.#isDurationChecked) {
      this.#isDurationChecked = true; // A browser's estimate can be wrong, so a retry leaves the decision to the server.
      await requireDuration(file);
    }
    const query = { in_directory: this.#directory !== null, return_voice: groupVoices };
    try {
      return await uploadFile({ file, path: this.#source.path, references, query, signal }, (event) =>
        this.#handleEvent(event),
      );
    } catch (error) {
      await requireReadableFiles();
      throw error;
    }
  }

  #stop() {
    queue.delete(this);
    this.#abortController?.abort();
    this.#setState("failed", "Stopped.", "stopped");
  }

  #handleRemove() {
    clearNotice(this);
    scheduleGrouping();
    if (this.visibleRows.length) return;
    tasks.delete(this);
    this.#outputRows = [];
  }

  #handleEvent(event) {
    switch (event.type) {
      case "upload":
        if (event.fraction === 1) return this.#showProgress("Checking…", 0);
        return this.#showProgress(`Uploading… ${Math.floor(100 * event.fraction)}%`, event.fraction);
      case "progress": {
        const activity = event.is_waiting ? "Waiting for the detector…" : "Checking…";
        const amount =
          event.entry_count > 1
            ? `${event.done_count} of ${event.entry_count} done`
            : `${formatDuration(event.decoded_s)} done`;
        return this.#showProgress(`${activity} ${amount}`, event.fraction);
      }
      case "playback":
        return this.#playbackChunks.push({
          track: event.track,
          blob: new Blob([Uint8Array.from(atob(event.base64), (byte) => byte.charCodeAt(0))]),
        });
      case "result": {
        const audioByTrack = new Map();
        for (const [track, chunks] of Map.groupBy(this.#playbackChunks.splice(0), (chunk) => chunk.track)) {
          const blobs = chunks.map((chunk) => chunk.blob);
          audioByTrack.set(track, new Blob(blobs, { type: "audio/mpeg" }));
        }
        this.#addOutputRow(event.report.path, (source) => createResultRow(event, audioByTrack, source));
        return scheduleGrouping();
      }
      case "failure":
        return this.#addOutputRow(event.path, (source) =>
          Object.assign(createMessageRow("failed", `Couldn't check it: ${event.error}.`, source), {
            error: event.error,
          }),
        );
    }
  }

  // A later attempt repeats the outputs of earlier ones. It replaces only outdated rows, and never restores a removed one.
  #addOutputRow(path, createOutputRow) {
    const index = this.#outputCount++;
    const previousRow = this.#outputRows[index];
    if (previousRow && !(hasRow(previousRow) && isOutdated(previousRow.settings))) return;
    const memberPath = path.slice(this.#source.path.length);
    const label =
      previousRow?.label ?? (memberPath ? createUniqueLabel(this.#source.label + memberPath) : this.#source.label);
    const row = createOutputRow({ ...this.#source, path, label });
    row.settings = this.#settings;
    row.handleRemove = () => this.#handleRemove();
    this.#outputRows[index] = row;
    const wasOpen = previousRow && findElement("[open]", previousRow.element);
    removeRow(previousRow);
    addRow(row);
    if (wasOpen && row.report) {
      previousRow.element.replaceWith(row.element);
      findElement("details", row.element).open = true;
    }
  }

  #showProgress(status, fraction) {
    updateList(() => {
      findElement(".status", this.#statusRow.element).textContent = status;
      findElement("progress", this.#statusRow.element).value = fraction;
    });
  }

  #setState(state, status, error = null) {
    addRow(this.#statusRow);
    Object.assign(this.#statusRow, { state, error });
    this.#statusRow.element.dataset.state = state;
    this.#showProgress(status, 0);
  }
}
