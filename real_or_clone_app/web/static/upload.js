// Requests to the server, and the validation that avoids uploading a file which it would reject.
import { parseJson } from "./dom.js";
import { getAuthorizationHeaders } from "./settings.js";

// The server sends an event at least twice a second, so this much inactivity means a dead connection.
const IDLE_TIMEOUT_MS = 90_000;
const CONNECTION_ERROR = "the connection to the server failed";
const METADATA_TIMEOUT_MS = 3000;
const MAX_UPLOAD_MB = Number(document.body.dataset.maxUploadMb);
const MAX_HOURS = Number(document.body.dataset.maxHours);
const CLI_ADVICE = "or run “real-or-clone check” on your own computer";
export const MAX_SECONDS = 3600 * MAX_HOURS;

// Dispatches the server's NDJSON events as they arrive, and resolves with the `end` event.
// It uses XMLHttpRequest because fetch does not report upload progress.
export function uploadFile({ file, path, references, query, signal }, handleEvent) {
  signal.throwIfAborted();
  const request = new XMLHttpRequest();
  let readOffset = 0;
  let idleTimer;

  return new Promise((resolve, reject) => {
    function abortRequest(message) {
      reject(new Error(message));
      request.abort();
    }

    function resetIdleTimer() {
      clearTimeout(idleTimer);
      idleTimer = setTimeout(abortRequest, IDLE_TIMEOUT_MS, "the server stopped answering");
    }

    function readEvents() {
      resetIdleTimer();
      if (request.status !== 200) return;
      const text = request.responseText;
      for (let lineEnd; (lineEnd = text.indexOf("\n", readOffset)) >= 0; readOffset = lineEnd + 1) {
        const event = parseJson(text.slice(readOffset, lineEnd));
        if (!event?.type)
          return abortRequest("something other than the detector answered. You may need to sign in again");
        if (event.type === "end") return resolve(event);
        if (event.type === "error") return abortRequest(event.error);
        handleEvent(event);
      }
    }

    request.upload.onprogress = ({ loaded, total }) => {
      resetIdleTimer();
      handleEvent({ type: "upload", fraction: loaded / total });
    };
    request.onprogress = readEvents;
    request.onload = () => {
      readEvents();
      reject(
        new Error(
          request.status === 200 ? "the answer broke off" : describeHttpError(request.status, request.responseText),
        ),
      );
    };
    request.onerror = () => abortRequest(CONNECTION_ERROR);
    request.onloadend = () => clearTimeout(idleTimer);
    signal.onabort = () => abortRequest(signal.reason.message);

    // Names are percent-encoded because the browser's own escaping of quotes is not reversible.
    const form = new FormData();
    form.append("file", file, encodeURIComponent(path));
    for (const reference of references) form.append("reference", reference, encodeURIComponent(reference.name));
    request.open("POST", `page/check?${new URLSearchParams(query)}`);
    for (const header of Object.entries(getAuthorizationHeaders())) request.setRequestHeader(...header);
    request.send(form);
    resetIdleTimer();
  });
}

// Sends `value` as a file, so that the server's upload limits apply to it. Resolves with a successful response.
export async function postJson(url, value, signal = null) {
  const body = new FormData();
  body.append("file", new Blob([JSON.stringify(value)]));
  const response = await fetch(url, { method: "POST", body, headers: getAuthorizationHeaders(), signal }).catch(() => {
    throw new Error(CONNECTION_ERROR);
  });
  if (!response.ok) throw new Error(describeHttpError(response.status, await response.text()));
  return response;
}

function describeHttpError(status, body) {
  if (status === 401) return "this server needs its API key. Enter it at the top of the page";
  return parseJson(body)?.error ?? `the server did not answer properly (HTTP ${status})`;
}

// The browser reports an unreadable file in a form as a network error.
export async function requireReadable(file) {
  const reader = file.stream().getReader();
  try {
    await reader.read();
    await reader.cancel();
  } catch {
    throw new Error(`“${file.name}” was moved, changed or deleted after you chose it. Choose it again`);
  }
}

export function requireSize(file) {
  if (file.size <= MAX_UPLOAD_MB * 1e6) return;
  const [size, limit] = [Math.ceil(file.size / 1e6), MAX_UPLOAD_MB].map((mb) => `${mb.toLocaleString("en")} MB`);
  throw new Error(`it is ${size}, and the limit is ${limit}. Save only its sound, as MP3 or M4A, ${CLI_ADVICE}`);
}

export async function requireDuration(file) {
  const seconds = await probeDuration(file);
  if (Number.isFinite(seconds) && seconds > MAX_SECONDS) {
    throw new Error(`it is longer than the limit of ${MAX_HOURS} hours. Cut it into parts, ${CLI_ADVICE}`);
  }
}

// Returns seconds, or a non-finite value if the browser cannot read the file's metadata.
async function probeDuration(file) {
  const audio = Object.assign(new Audio(), { preload: "metadata", src: URL.createObjectURL(file) });
  await new Promise((resolve) => {
    audio.onloadedmetadata = resolve;
    audio.onerror = resolve;
    setTimeout(resolve, METADATA_TIMEOUT_MS);
  });
  const seconds = audio.duration;
  URL.revokeObjectURL(audio.src);
  audio.removeAttribute("src");
  audio.load();
  return seconds;
}
