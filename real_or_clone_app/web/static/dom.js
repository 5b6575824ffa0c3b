// DOM and formatting helpers, and the error notice, which has a fixed position in the viewport.
const DOWNLOAD_URL_LIFETIME_MS = 60_000;

export const findElement = (selector, parent = document) => parent.querySelector(selector);

export const cloneTemplate = (selector) => document.importNode(findElement(selector).content.firstElementChild, true);

export function formatDuration(seconds) {
  const wholeSeconds = Math.floor(seconds);
  return `${Math.floor(wholeSeconds / 60)}:${String(wholeSeconds % 60).padStart(2, "0")}`;
}

export function downloadBlob(fileName, blob) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
}

// Downloads use buttons, because a small pointer movement turns a click on a link into a drag.
export function bindDownload(button, fileName, blob) {
  button.hidden = !blob;
  button.onclick = () => downloadBlob(fileName, blob);
}

// The first click of a double click can change the layout, so the second click would hit another button.
export function bindSingleClick(button, handleClick) {
  button.onclick = ({ detail: clickCount }) => clickCount < 2 && handleClick();
}

export function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

const messagesByOwner = new Map();

// `owner` identifies the failed operation, so that its retry or removal can clear the message.
export function showNotice(message, owner = null) {
  messagesByOwner.delete(owner);
  messagesByOwner.set(owner, message);
  renderNotice();
}

export function clearNotice(owner) {
  if (messagesByOwner.delete(owner)) renderNotice();
}

export function clearAllNotices() {
  messagesByOwner.clear();
  renderNotice();
}

function renderNotice() {
  findElement("#notice").hidden = !messagesByOwner.size;
  findElement("#notice p").textContent = [...messagesByOwner.values()].at(-1) ?? "";
}

findElement("#notice button").onclick = clearAllNotices;
