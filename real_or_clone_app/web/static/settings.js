// The controls that affect requests: reference recordings, grouping by voice and the API key.
import { clearNotice, findElement, showNotice } from "./dom.js";

const MAX_REFERENCE_COUNT = Number(document.body.dataset.maxReferenceCount);
const referenceInput = findElement("#reference-files");
const groupCheckbox = findElement("#group-voices");

let references = []; // Replaced, never mutated, so that snapshots can be compared by identity.

export const getSettings = () => ({ references, groupVoices: groupCheckbox.checked });

// Whether a result that was computed with the snapshot `settings` lacks something that the controls now request.
export const isOutdated = (settings) =>
  settings.references !== references || (groupCheckbox.checked && !settings.groupVoices);

export function getAuthorizationHeaders() {
  const apiKey = findElement("#api-key")?.value.trim();
  return apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
}

export function bindSettings(handleChange) {
  function setReferences(files) {
    if (files.length > MAX_REFERENCE_COUNT) {
      return showNotice(`Choose at most ${MAX_REFERENCE_COUNT} known recordings.`, referenceInput);
    }
    clearNotice(referenceInput);
    references = files;
    findElement("#reference-names").textContent = files.map((file) => file.name).join(", ");
    findElement("#references").hidden = !files.length;
    handleChange();
  }

  findElement("#add-references").onclick = () => referenceInput.click();
  findElement("#clear-references").onclick = () => {
    setReferences([]);
    findElement("#add-references").focus();
  };
  referenceInput.onchange = () => {
    const getKey = (file) => [file.name, file.size, file.lastModified].join("/");
    setReferences([...new Map([...references, ...referenceInput.files].map((file) => [getKey(file), file])).values()]);
    referenceInput.value = "";
  };
  groupCheckbox.onchange = handleChange;
}
