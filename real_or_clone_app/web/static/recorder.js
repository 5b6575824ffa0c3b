// Recording from the microphone.
import { findElement, formatDuration } from "./dom.js";
import { MAX_SECONDS } from "./upload.js";

// A browser's speech enhancement leaves artifacts that the detector can mistake for synthesis.
const RAW_AUDIO_CONSTRAINTS = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
const BITS_PER_SECOND = 96_000;
const DURATION_MARGIN_S = 10;

let recorder = null;
let isPermissionPending = false;
let recordingCount = 0;

export const isRecording = () => recorder !== null;

export async function toggleRecording(handleFile) {
  if (recorder) return recorder.stop();
  if (isPermissionPending) return;
  isPermissionPending = true;
  startRecording(await openMicrophone().finally(() => (isPermissionPending = false)), handleFile);
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers only record on localhost or https. Choose a file instead.");
  return navigator.mediaDevices.getUserMedia({ audio: RAW_AUDIO_CONSTRAINTS }).catch(() => {
    throw new Error("The microphone isn't available. Allow it in your browser, or choose a file.");
  });
}

function startRecording(microphone, handleFile) {
  const chunks = [];
  const startMs = Date.now();
  recorder = new MediaRecorder(microphone, { audioBitsPerSecond: BITS_PER_SECOND });
  recorder.ondataavailable = ({ data }) => {
    chunks.push(data);
    const seconds = (Date.now() - startMs) / 1000;
    renderTimer(seconds);
    if (seconds > MAX_SECONDS - DURATION_MARGIN_S) recorder.stop();
  };
  recorder.onstop = () => {
    for (const track of microphone.getTracks()) track.stop();
    recorder = null;
    renderTimer(null);
    const extension = chunks[0]?.type.match(/\/(\w+)/)?.[1] ?? "webm";
    handleFile(new File(chunks, `Your recording ${++recordingCount}.${extension}`));
  };
  recorder.start(1000);
  renderTimer(0);
}

function renderTimer(seconds) {
  findElement("#record").textContent = seconds === null ? "Record" : "Stop and check";
  findElement("#recording").textContent = seconds === null ? "" : `Recording… ${formatDuration(seconds)}`;
}
