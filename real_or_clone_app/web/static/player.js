// Playback of a result's audio: from a point on the timeline, from a suspect span, or one speaker's turns only.
import { findElement } from "./dom.js";

const TURN_POLL_INTERVAL_MS = 20; // `timeupdate` fires only every 250 ms, which would play the next speaker's first word.
const SEEK_TOLERANCE_S = 0.1;

// `audioByTrack` maps each audio track's index to a Blob.
export function bindPlayer(details, audioByTrack) {
  const audio = findElement("audio", details);
  const timeline = findElement(".timeline", details);
  const durationS = Number(timeline.dataset.seconds);
  const [firstTrack] = audioByTrack.keys();
  let loadedTrack = null;
  let pendingTurns = [];
  let turnTimer;

  function loadTrack(track) {
    if (track === loadedTrack) return;
    loadedTrack = track;
    URL.revokeObjectURL(audio.src);
    if (track === null) audio.removeAttribute("src");
    else audio.src = URL.createObjectURL(audioByTrack.get(track));
    audio.load();
  }

  // Plays each turn from its `start_s`. One without `end_s` plays to the end of the recording.
  function playTurns(turns) {
    clearInterval(turnTimer);
    pendingTurns = turns;
    if (!turns.length) return audio.pause();
    if (audio.readyState === audio.HAVE_NOTHING) return; // A track that is still loading cannot seek yet.
    audio.currentTime = turns[0].start_s;
    audio.play().catch(() => {}); // It rejects only when a pause or another seek interrupts it.
    if (turns[0].end_s) turnTimer = setInterval(advanceTurn, TURN_POLL_INTERVAL_MS);
  }

  function advanceTurn() {
    if (audio.ended || audio.currentTime >= pendingTurns[0].end_s) playTurns(pendingTurns.slice(1));
  }

  function loadElementTrack(element) {
    const track = element.closest("[data-track]")?.dataset.track;
    if (track) loadTrack(Number(track));
  }

  // Audio is loaded only while the row is open, because browsers limit the number of media players on a page.
  details.ontoggle = () => {
    playTurns([]);
    loadTrack(details.open ? firstTrack : null);
  };
  audio.onloadedmetadata = () => pendingTurns.length && playTurns(pendingTurns);
  // A seek with the player's own controls ends the speaker's playlist.
  audio.onseeking = () => {
    if (Math.abs(audio.currentTime - pendingTurns[0]?.start_s) > SEEK_TOLERANCE_S) clearInterval(turnTimer);
  };
  audio.ontimeupdate = () =>
    timeline.style.setProperty("--played", `${100 * Math.min(1, audio.currentTime / durationS)}%`);
  timeline.onclick = ({ clientX, target }) => {
    const { left, width } = timeline.getBoundingClientRect();
    loadElementTrack(target);
    playTurns([{ start_s: (durationS * (clientX - left)) / width }]);
  };
  for (const button of details.querySelectorAll("[data-turns]")) {
    button.onclick = () => {
      loadElementTrack(button);
      playTurns(JSON.parse(button.dataset.turns));
    };
  }
}
