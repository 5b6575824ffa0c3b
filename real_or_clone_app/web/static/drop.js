// Drag and drop. The whole window is the target, because the default action navigates away from the page.
const MAX_FILE_COUNT = 1000;
const HIDDEN_NAME = /^\.|^__MACOSX$/;

// Calls `handleFiles` with objects that have `file`, its `path`, and the dropped `directory` that held it, if any.
// `file` is null for a hidden entry, which is never uploaded.
export function bindDrop(handleFiles, handleError) {
  let isInternalDrag = false;
  document.ondragstart = () => (isInternalDrag = true);
  document.ondragend = () => (isInternalDrag = false);
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", !isInternalDrag);
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    if (!isInternalDrag) listDroppedFiles(event.dataTransfer).then(handleFiles, ({ message }) => handleError(message));
  };
}

async function listDroppedFiles({ items }) {
  // A DataTransfer is readable only until the first await.
  const droppedItems = [...items]
    .filter((item) => item.kind === "file")
    .map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  if (!droppedItems.length) throw new Error("Links aren't fetched. Save the recording, then drop the file.");
  const sources = [];
  for (const { entry, file } of droppedItems) {
    for await (const source of entry?.isDirectory ? walkDirectory(entry, { name: entry.name }) : [{ file }]) {
      if (sources.push(source) > MAX_FILE_COUNT) {
        throw new Error(
          `That is over ${MAX_FILE_COUNT} files. Drop fewer, or run “real-or-clone check” on the folder.`,
        );
      }
    }
  }
  if (!sources.length) throw new Error("That folder holds no files.");
  return sources;
}

async function* walkDirectory(directoryEntry, directory) {
  const reader = directoryEntry.createReader();
  const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let entries; (entries = await readBatch()).length;) {
    for (const entry of entries) {
      if (HIDDEN_NAME.test(entry.name)) {
        yield { file: null, directory };
      } else if (entry.isDirectory) {
        yield* walkDirectory(entry, directory);
      } else {
        const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
        yield { file, path: entry.fullPath.slice(1), directory };
      }
    }
  }
}
