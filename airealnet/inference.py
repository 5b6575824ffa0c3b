"""The inference engine: recordings in, results out. Decoding and voice activity detection overlap with the model."""

import dataclasses
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from airealnet.calibration import Floats
from airealnet.config import ModelConfig
from airealnet.contexts import InferenceRequest, Job, ModelOutputs, Runner, build_requests, require_finite
from airealnet.references import References, build_references, list_reference_sources
from airealnet.result import Result, VoiceRecord
from airealnet.scoring import ChunkScores, DecisionPolicy, RecordingScores, validate_prior
from airealnet.stereo import ChannelSplitter, ChannelStream, iter_windows
from airealnet.vad import VoiceActivityDetector, split_into_chunks
from airealnet.voices import Verifier, VoiceCalibration, group_voices, normalize_embeddings
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, TrackBlock, load_audio, open_audio
from audio_airealnet.limits import MAX_SECONDS, require_length

DEFAULT_THREAD_COUNT = min(os.process_cpu_count() or 1, 16)
LIVE_WINDOW_S = 4.0
MIN_LIVE_WINDOW_S = 1.0
MAX_LIVE_WINDOW_S = 600.0
RUNNING_VERDICT_S = 600.0
RUNNING_FIELDS = ("verdict", "p_clone", "reason", "lean", "calibrated")


class InferenceEngine:
    """Checks recordings with one model. Threads may share it.

    Args:
        config: The model's config.
        runner: Runs the network.
        vad: Finds the speech.
    """

    def __init__(self, config: ModelConfig, runner: Runner, vad: VoiceActivityDetector) -> None:
        self.config = config
        self.runner = runner
        self.vad = vad
        # All reader threads share the slots. Otherwise the queued audio would grow with the square of the cores.
        self._job_slots = threading.Semaphore(2 * runner.capacity)

    @property
    def has_voices(self) -> bool:
        """Whether the model has a voice projection, which `speakers`, references and grouping need."""
        return bool(getattr(self.config, "voice_size", 0))

    def check(
        self,
        source: Any,
        *,
        aggregate: str | None = None,
        threshold: float | None = None,
        prior: float | None = None,
        references: Any = None,
        verifier: Verifier | None = None,
        return_voice: bool = False,
        **score_options: Any,
    ) -> Result:
        """Check one recording.

        Args:
            source: Anything that `open_audio` accepts.
            aggregate: `mean`, `max` or `fusion`, in place of the config's.
            threshold: One threshold on `p_clone`, in place of the config's two.
            prior: The expected fraction of clones, for `p_clone_given_prior`.
            references: Known recordings of one person, or the result of `load_references`, for `reference_match`.
            verifier: An external speaker verifier that compares with `references`, in place of the model's own.
            return_voice: Whether to return the main speaker's embedding as `voice`, for `group_voices`.
            **score_options: The options of `score`.

        Returns:
            The verdict with its evidence.

        Raises:
            AudioError: If the recording or a reference cannot be read.
            ValueError: If an option is out of range, or needs a voice projection that the model lacks.
        """
        options = (aggregate, threshold, prior, references, verifier, return_voice)
        build_result, verifier = self._prepare_decision(*options, score_options.get("allow_urls", True))
        return build_result(self.score(source, verifier=verifier, **score_options))

    def check_many(
        self,
        sources: Iterable[Any],
        *,
        aggregate: str | None = None,
        threshold: float | None = None,
        prior: float | None = None,
        references: Any = None,
        verifier: Verifier | None = None,
        return_voice: bool = False,
        **score_options: Any,
    ) -> Iterator[Result | AudioError]:
        """Check recordings on all cores, lazily and in order, with the options of `check`.

        Returns:
            A result for each source, or the `AudioError` of one that cannot be read.

        Raises:
            ValueError: As `check` does for its options and references, before any source is read.
        """
        options = (aggregate, threshold, prior, references, verifier, return_voice)
        build_result, verifier = self._prepare_decision(*options, score_options.get("allow_urls", True))
        return (
            scores if isinstance(scores, AudioError) else build_result(scores)
            for scores in self.score_many(sources, verifier=verifier, **score_options)
        )

    def listen(
        self,
        source: Any,
        *,
        window_s: float = LIVE_WINDOW_S,
        aggregate: str | None = None,
        threshold: float | None = None,
        prior: float | None = None,
        references: Any = None,
        verifier: Verifier | None = None,
    ) -> Iterator[tuple[float, Result]]:
        """Check each `window_s` seconds of a pipe or `LiveAudio` as they arrive, with the options of `check`.

        Yields:
            Each window's start in seconds and its result, whose `running` is the verdict on the last ten minutes.

        Raises:
            AudioError: If the stream cannot be read.
            ValueError: If an option is out of range.
        """
        if not MIN_LIVE_WINDOW_S <= window_s <= MAX_LIVE_WINDOW_S:
            raise ValueError(
                f"a window must last from {MIN_LIVE_WINDOW_S:g} to {MAX_LIVE_WINDOW_S:g} seconds, got {window_s:g}"
            )
        build_result, verifier = self._prepare_decision(aggregate, threshold, prior, references, verifier)
        stream = open_audio(source)
        splitter = ChannelSplitter(self.vad)
        recent_chunks = deque[list[ChunkScores]](maxlen=round(RUNNING_VERDICT_S / window_s))
        reported = RecordingScores([], 0.0)  # The warnings and the label as of the previous window.
        for window in itertools.chain(iter_windows(stream.iter_tracks(), round(window_s * SAMPLE_RATE_HZ)), [None]):
            current = RecordingScores([], 0.0, stream.truncated, stream.provenance, stream.warnings)
            if window is None and current == reported:
                return
            # Without a window, the stream ended at a window's boundary with a new warning or label.
            start_s = int(window.positions[0]) / SAMPLE_RATE_HZ if window else stream.duration_s
            seconds = int(window.positions[-1] + 1 - window.positions[0]) / SAMPLE_RATE_HZ if window else 0.0
            recent_chunks.append(self._score_channels(splitter.split([window] if window else []), True, verifier))
            all_chunks = _assign_channels(itertools.chain(*recent_chunks), splitter)
            overall = build_result(dataclasses.replace(current, chunks=all_chunks, seconds=seconds))
            running = {name: getattr(overall, name) for name in RUNNING_FIELDS}
            chunks = _assign_channels(recent_chunks[-1], splitter)
            warnings = [warning for warning in current.warnings if warning not in reported.warnings]
            result = build_result(dataclasses.replace(current, chunks=chunks, seconds=seconds, warnings=warnings))
            yield start_s, dataclasses.replace(result, running=running)
            reported = current

    def load_references(self, sources: Any, verifier: Verifier | None = None, **score_options: Any) -> References:
        """Screen and pool known recordings of one person, for use as `references` in many checks.

        Args:
            sources: A recording, a directory, or a list of either.
            verifier: An external speaker verifier, in place of the model's voice projection.
            **score_options: The options of `score`.

        Returns:
            Their pooled voice. Its `warnings` name each reference that was rejected.

        Raises:
            AudioError: If a reference cannot be read.
            ValueError: If there are no references, or the model has no voice projection.
        """
        self._require_voices("references")
        names, audio_sources = zip(*list_reference_sources(sources), strict=True)
        policy = DecisionPolicy.from_config(self.config)
        recordings = []
        for name, scores in zip(names, self.score_many(audio_sources, verifier=verifier, **score_options), strict=True):
            if isinstance(scores, AudioError):
                raise AudioError(f"reference {name}: {scores}") from scores
            recordings.append((name, policy.build_result(scores), scores.pool_voice(verifier is not None)))
        fields = verifier.voice_calibration if verifier else self.config.voice_calibration
        return build_references(recordings, VoiceCalibration(**fields) if fields else None, verifier)

    def group_voices(self, voices: Sequence[VoiceRecord | None]) -> list[int | None]:
        """Group recordings that sound like one voice.

        Args:
            voices: Each recording's `Result.voice`, from a check with `return_voice=True`, or None.

        Returns:
            Group numbers from 0 in order of first appearance, and None where there is too little speech.

        Raises:
            ValueError: If the model has no voice projection.
        """
        self._require_voices("grouping by voice")
        return group_voices(voices, VoiceCalibration(**self.config.voice_calibration or {}))

    def embed_many(
        self, sources: Iterable[Any], verifier: Verifier | None = None, allow_urls: bool = False
    ) -> Iterator[Floats | None]:
        """Compute one voice embedding for each recording, lazily and in order.

        Args:
            sources: Anything that `open_audio` accepts.
            verifier: An external speaker verifier. It gets each recording whole, as in published protocols.
            allow_urls: Whether a source may be a URL.

        Returns:
            Unit vectors, and None for a recording that cannot be read or has no speech.

        Raises:
            ValueError: If there is neither a voice projection nor a `verifier`.
        """
        if verifier is None:
            self._require_voices("speaker verification")

        def embed_source(source: Any) -> Floats | None:
            try:
                if verifier:
                    embedding = verifier.embed_waveform(load_audio(source, allow_urls=allow_urls))
                    require_finite(embedding)
                    return normalize_embeddings(embedding)
                voice = self.score(source, allow_urls=allow_urls, audio_only=True, use_all_cores=False).pool_voice()
            except AudioError:
                return None
            return normalize_embeddings(voice.embeddings[0]) if voice else None

        return map_with_prefetch(embed_source, sources, self.runner.capacity)

    def score(
        self,
        source: Any,
        *,
        allow_urls: bool = True,
        max_seconds: float = MAX_SECONDS,
        audio_only: bool = False,
        on_block: Callable[[TrackBlock], object] = lambda _: None,
        use_all_cores: bool = True,
        verifier: Verifier | None = None,
    ) -> RecordingScores:
        """Compute a recording's raw scores, before calibration.

        Args:
            source: Anything that `open_audio` accepts.
            allow_urls: Whether `source` may be a URL.
            max_seconds: The longest recording to accept.
            audio_only: Whether to ignore the label in the file's metadata.
            on_block: Called with each decoded block, to show progress. An exception from it cancels the work.
            use_all_cores: False if other recordings are being scored concurrently.
            verifier: An external speaker verifier that also embeds each window.

        Raises:
            AudioError: If the recording cannot be read or is too long, or the model's output is not finite.
        """
        stream = open_audio(source, allow_urls=allow_urls, max_seconds=max_seconds)
        splitter = ChannelSplitter(self.vad)

        def iter_blocks() -> Iterator[TrackBlock]:
            for block in stream.iter_tracks():
                # The result comes at the end, so the limit applies to pipes too.
                require_length(stream.seconds, max_seconds)
                on_block(block)
                yield block

        chunks = self._score_channels(splitter.split(iter_blocks()), use_all_cores, verifier)
        return RecordingScores(
            chunks=_assign_channels(chunks, splitter),
            seconds=stream.duration_s,
            truncated=stream.truncated,
            provenance=None if audio_only else stream.provenance,
            warnings=stream.warnings,
            codec=stream.codec,
            source_rate_hz=stream.source_rate_hz,
        )

    def score_many(self, sources: Iterable[Any], **score_options: Any) -> Iterator[RecordingScores | AudioError]:
        """Apply `score` on all cores, lazily and in order. A source that cannot be read yields its error."""

        def score_source(source: Any, use_all_cores: bool = False) -> RecordingScores | AudioError:
            try:
                return self.score(source, use_all_cores=use_all_cores, **score_options)
            except AudioError as error:
                return error

        remaining = iter(sources)
        first_two = list(itertools.islice(remaining, 2))
        if len(first_two) == 1:
            yield score_source(first_two[0], use_all_cores=True)
        else:
            yield from map_with_prefetch(score_source, itertools.chain(first_two, remaining), self.runner.capacity)

    def score_channel(
        self, stream: ChannelStream, use_all_cores: bool, verifier: Verifier | None = None
    ) -> Iterator[ChunkScores]:
        """Score the speech of one channel, chunk by chunk. A detector with an external model overrides this."""
        pending: deque[tuple[list[InferenceRequest], Iterable[ModelOutputs]]] = deque()
        speech = stream.repeat_filter.drop_repeats(self.vad.find(stream.blocks))
        for chunk, is_last in split_into_chunks(speech, self.config.chunk_s):
            requests = build_requests(chunk, self.config.context_s or self.config.chunk_s)
            jobs = [request.job for request in requests]
            if use_all_cores and is_last and not pending:
                pending.append((requests, self.runner.run(jobs)))
            else:
                pending.append((requests, map(Future.result, [self._submit_job(job) for job in jobs])))
            while len(pending) > (0 if is_last else self.runner.capacity):
                pairs = zip(*pending.popleft(), strict=True)
                contexts = [request.read_outputs(outputs, self.config, verifier) for request, outputs in pairs]
                yield ChunkScores(contexts, stream.channel, stream.track)

    def _score_channels(
        self, streams: Iterable[ChannelStream], use_all_cores: bool, verifier: Verifier | None
    ) -> list[ChunkScores]:
        return [chunk for stream in streams for chunk in self.score_channel(stream, use_all_cores, verifier)]

    def _submit_job(self, job: Job) -> Future[ModelOutputs]:
        self._job_slots.acquire()
        future = self.runner.submit(job)
        future.add_done_callback(lambda _: self._job_slots.release())
        return future

    def _prepare_decision(
        self,
        aggregate: str | None,
        threshold: float | None,
        prior: float | None,
        references: Any,
        verifier: Verifier | None,
        return_voice: bool = False,
        allow_urls: bool = True,
    ) -> tuple[Callable[[RecordingScores], Result], Verifier | None]:
        """Validate the options of `check`. Return the function that decides, and the verifier that it needs."""
        policy = DecisionPolicy.from_config(self.config, aggregate, threshold)
        validate_prior(prior)
        if return_voice:
            self._require_voices("grouping by voice")
        if references is None and verifier is not None:
            raise ValueError("verifier needs references to compare with")
        if references is not None and not isinstance(references, References):
            references = self.load_references(references, verifier, allow_urls=allow_urls)
        build_result = partial(policy.build_result, prior=prior, references=references, return_voice=return_voice)
        return build_result, references and references.verifier

    def _require_voices(self, purpose: str) -> None:
        if not self.has_voices:
            raise ValueError(
                f"this model has no voice projection (voice_size is 0), so it cannot be used for {purpose}; "
                "use the default detector, or train the model again with this version"
            )


def map_with_prefetch[Input, Output](
    function: Callable[[Input], Output], items: Iterable[Input], thread_count: int = DEFAULT_THREAD_COUNT
) -> Iterator[Output]:
    """Apply `function` on threads, in order. It yields each output when ready, and buffers only a few."""
    pool = ThreadPoolExecutor(thread_count, "read")
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (pending[0].done() or len(pending) > 2 * thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _assign_channels(chunks: Iterable[ChunkScores], splitter: ChannelSplitter) -> list[ChunkScores]:
    """Attribute the chunks from before a call was split to the channel that had spoken alone."""
    return [
        chunk._replace(channel=splitter.get_first_channel(chunk.track)) if chunk.channel is None else chunk
        for chunk in chunks
    ]
