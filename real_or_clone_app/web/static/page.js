// The entry point: binds the inputs (file chooser, drop, microphone, example) and the toolbar.
import { CheckTask, countSkippedFile, followTask, rerunOutdatedTasks } from "./check.js";
import { clearAllNotices, findElement, showNotice } from "./dom.js";
import { bindDrop } from "./drop.js";
import { getRows } from "./list.js";
import { isRecording, toggleRecording } from "./recorder.js";
import { bindSettings } from "./settings.js";
import { downloadTable, scheduleGrouping } from "./toolbar.js";

const EXAMPLE_NAME = "Example of an AI voice.opus";
const DOUBLE_TAP_MS = 600;

let exampleTask = null;
let lastRecordTapMs = -Infinity;

function addTasks(tasks) {
  clearAllNotices();
  followTask(tasks.length === 1 ? tasks[0] : null);
  for (const task of tasks) task.enqueue();
}

// The smallest files go first, which minimizes the time to the first result.
function addFiles(sources) {
  const { visible = [], hidden = [] } = Object.groupBy(sources, ({ file }) => (file ? "visible" : "hidden"));
  for (const { directory } of hidden) countSkippedFile(directory);
  visible.sort((first, second) => first.file.size - second.file.size);
  addTasks(visible.map((source) => new CheckTask(source)));
}

async function fetchExample(signal) {
  const response = await fetch("example.opus", { signal }).catch(() => null);
  if (!response?.ok) throw new Error("the server did not answer");
  return response.blob();
}

findElement("#choose").onclick = () => findElement("#files").click();
findElement("#files").onchange = ({ target }) => {
  addFiles([...target.files].map((file) => ({ file })));
  target.value = "";
};
bindDrop(addFiles, showNotice);

findElement("#example").onclick = () => {
  if (exampleTask?.visibleRows.length) return followTask(exampleTask);
  exampleTask = new CheckTask({ path: EXAMPLE_NAME, getFile: fetchExample });
  addTasks([exampleTask]);
};

findElement("#record").onclick = ({ timeStamp }) => {
  if (timeStamp - lastRecordTapMs < DOUBLE_TAP_MS) return;
  lastRecordTapMs = timeStamp;
  clearAllNotices();
  const addRecording = (file) => addTasks([new CheckTask({ file, isFromMicrophone: true })]);
  toggleRecording(addRecording).catch(({ message }) => showNotice(message));
};

bindSettings(() => {
  rerunOutdatedTasks();
  scheduleGrouping();
});
findElement("#download-table").onclick = downloadTable;

// Once the user interacts with a result, no task that finishes later may scroll the page.
for (const type of ["click", "play"]) {
  findElement("#list").addEventListener(type, ({ target }) => target.closest(".result") && followTask(null), {
    capture: true,
  });
}

// The results exist only in this tab.
window.onbeforeunload = (event) => {
  if (isRecording() || getRows().length) event.preventDefault();
};
