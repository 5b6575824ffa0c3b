"""Input limits, the errors for audio that cannot be used, and the warnings for the parts that were not decoded."""

from collections import defaultdict
from dataclasses import dataclass, field

MAX_SECONDS = 6 * 3600
MAX_FILE_BYTES = 8 * 2**30  # Three hours of 96 kHz, 24-bit stereo fit.
MIN_RATE_HZ = 4_000
MAX_RATE_HZ = 384_000
MAX_CHANNELS = 32
MAX_TRACKS = 16

# The shortest speech that gets a score. Healthy files lose a packet or two at their ends and at splices.
MIN_REPORTED_LOSS_S = 0.25


class AudioError(ValueError):
    """The input cannot be used as audio.

    Args:
        cause: The reason. It becomes a one-line message, and must not contain the input's path.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(" ".join(cause.split()))


class NotAudio(AudioError):
    """The input is another type of file, such as text or an image, and not a corrupt recording."""


class NoAudioTrackError(NotAudio):
    """The input is a valid media file without an audio track, such as a GIF stored as MP4."""


def require_length(seconds: float, max_seconds: float) -> None:
    """Raise AudioError if `seconds` exceeds `max_seconds`."""
    if seconds > max_seconds:
        limit = f"{max_seconds / 3600:g} hours" if max_seconds > 3600 else f"{max_seconds / 60:g} minutes"
        raise AudioError(f"the recording is too long: the limit is {limit}")


def require_size(size_bytes: int, max_bytes: int = MAX_FILE_BYTES) -> None:
    """Raise AudioError if `size_bytes` exceeds `max_bytes`."""
    if size_bytes > max_bytes:
        raise AudioError(f"the file is too large: the limit is {max_bytes / 2**20:,.0f} MiB")


def require_format(rate_hz: float, channel_count: int) -> None:
    """Raise AudioError if `rate_hz` or `channel_count` is outside the supported range."""
    if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
        raise AudioError(f"the sampling rate is {rate_hz:,} Hz: it must be from {MIN_RATE_HZ:,} to {MAX_RATE_HZ:,} Hz")
    if channel_count > MAX_CHANNELS:
        raise AudioError(f"the audio has {channel_count:,} channels: the limit is {MAX_CHANNELS}")


@dataclass
class LossReport:
    """The parts of a recording that were not decoded.

    Attributes:
        truncated: The end of the file is missing, or is filled with zeros.
        has_unread_data: Audio follows the part that was decoded.
        lost_seconds: The duration of the undecodable packets of each track. The key is None if there is only one track.
        skipped_tracks: The reason why each of these tracks was not decoded.
        advice: How to get the undecodable packets decoded, if that is known.
    """

    truncated: bool = False
    has_unread_data: bool = False
    lost_seconds: defaultdict[int | None, float] = field(default_factory=lambda: defaultdict(float))
    skipped_tracks: dict[int, str] = field(default_factory=dict)
    advice: str = ""

    def list_warnings(self) -> list[dict[str, str]]:
        """Return a `code` and a `message` for each loss. Messages count tracks from 1, as players do."""
        warnings = []
        if self.truncated:
            warnings.append(("truncated", "The file is incomplete, so the end of the recording was not analyzed."))
        for track, seconds in self.lost_seconds.items():
            if seconds >= MIN_REPORTED_LOSS_S:
                subject = "the audio" if track is None else f"audio track {track + 1}"
                message = f"About {seconds:,.1f} s of {subject} could not be decoded and was not analyzed."
                warnings.append(("undecodable_audio", f"{message} {self.advice}".strip()))
        for track, reason in sorted(self.skipped_tracks.items()):
            warnings.append(("undecodable_track", f"Audio track {track + 1} was not analyzed: {reason}."))
        if self.has_unread_data:
            message = "The file continues after the end that it declares, and that part was not analyzed."
            warnings.append(("unread_data", message))
        return [{"code": code, "message": message} for code, message in warnings]
