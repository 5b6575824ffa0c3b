"""The `audio-classification` pipeline of an AIRealNet checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from pydoc import locate
from typing import Any

from transformers import Pipeline, PreTrainedModel
from transformers.pipelines import PIPELINE_REGISTRY

from airealnet.inference import InferenceEngine
from airealnet.precision import fall_back_to_cpu, select_precision
from airealnet.references import References, is_single_recording
from airealnet.runners import create_runner
from airealnet.scoring import DecisionPolicy, RecordingScores, validate_prior
from airealnet.serialization import drop_stale_calibration
from airealnet.vad import VAD_FILE, VoiceActivityDetector
from audio_airealnet import AudioError

TASK = "audio-classification"
OPTIONS = ("top_k", "aggregate", "threshold", "prior", "references", "details", "function_to_apply")


class AIRealNetPipeline(Pipeline):
    """Returns `[{"score", "label"}, ...]`, best first: a list of those for a list, an iterator for an iterable.

    Every option but `precision` may be given at construction or in a call. `batch_size` has no effect, because the
    pipeline batches by itself.

    Args:
        details: Whether to return a dict with `labels` and all fields of `Result`. By default it does so only
            with `prior` or `references`, whose outputs are among those fields.
        top_k: The number of labels to return.
        aggregate: `mean`, `max` or `fusion`, in place of the config's.
        threshold: One threshold on `p_clone` for the verdict, in place of the config's two.
        prior: The expected fraction of clones, for `p_clone_given_prior`.
        references: Known recordings of one person, for `reference_match`.
        precision: `fp32` turns the fast path off.

    Raises:
        AudioError: If an input or a reference cannot be read.
        ValueError: If an option is out of range.
    """

    _load_processor = False
    _load_image_processor = False
    _load_video_processor = False
    _load_feature_extractor = False
    _load_tokenizer = False

    def __init__(self, model: PreTrainedModel, *args: Any, precision: str = "auto", **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
        self.options: dict[str, Any] = {}
        super().__init__(model, *args, **kwargs)
        self.device = self.model.to(fall_back_to_cpu(model.device)).device
        drop_stale_calibration(model.config, model.network)
        self.precision = select_precision(precision, self.model.device, model.config.allow_int8)
        runner = create_runner(self.model.float().network, self.precision)
        self.engine = InferenceEngine(model.config, runner, VoiceActivityDetector(model.get_vad_file(VAD_FILE)))
        self.options = self._sanitize_parameters(**options)[2]

    def __call__(
        self, inputs: Any, *, batch_size: int | None = None, num_workers: int | None = None, **options: Any
    ) -> Any:
        unknown = options.keys() - OPTIONS
        if unknown:
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(OPTIONS)}")
        options = self._sanitize_parameters(**options)[2]
        if is_single_recording(inputs):
            return self.run_single(inputs, {}, {}, options)
        results = self._iter_outputs(inputs, options)
        return list(results) if isinstance(inputs, list | tuple) else results

    def _iter_outputs(self, inputs: Iterable[Any], options: dict[str, Any]) -> Iterator[Any]:
        for index, scores in enumerate(self.engine.score_many(map(self.preprocess, inputs))):
            if isinstance(scores, AudioError):
                raise AudioError(f"input {index}: {scores}") from scores
            yield self.postprocess(scores, **options)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        options = self.options | {name: kwargs[name] for name in OPTIONS if name in kwargs}
        if options.pop("function_to_apply", None) not in (None, "softmax"):
            raise ValueError("scores are calibrated probabilities; details=True also gives their log-odds")
        if options.get("top_k") is not None and options["top_k"] < 1:
            raise ValueError(f"top_k must be at least 1, got {options['top_k']}")
        DecisionPolicy.from_config(self.model.config, options.get("aggregate"), options.get("threshold"))
        validate_prior(options.get("prior"))
        if options.get("references") is not None and not isinstance(options["references"], References):
            options["references"] = self.engine.load_references(options["references"])
        return {}, {}, options

    def preprocess(self, input_: Any) -> Any:
        """Return the audio of a dataset row, or any other input unchanged."""
        return input_["audio"] if isinstance(input_, Mapping) and "audio" in input_ else input_

    def forward(self, model_inputs: Any) -> RecordingScores:
        return self._forward(model_inputs)

    def _forward(self, input_tensors: Any) -> RecordingScores:
        return self.engine.score(input_tensors)

    def postprocess(
        self,
        model_outputs: RecordingScores,
        top_k: int | None = None,
        aggregate: str | None = None,
        threshold: float | None = None,
        prior: float | None = None,
        references: References | None = None,
        details: bool | None = None,
    ) -> Any:
        policy = DecisionPolicy.from_config(self.model.config, aggregate, threshold)
        result = policy.build_result(model_outputs, prior, references)
        if details is None:
            details = prior is not None or references is not None
        labels = result.labels()[:top_k]
        return {"labels": labels, **result.to_dict()} if details else labels


def register_model_pipeline() -> None:
    """Make `pipeline(TASK, model=model_object)` give our models their own pipeline, as it does for a directory.

    For an object, transformers ignores the config and would use its stock pipeline, whose scores are uncalibrated.
    """
    task = PIPELINE_REGISTRY.supported_tasks[TASK]
    stock_impl = task["impl"]
    if getattr(stock_impl, "dispatches_on_model", False):
        return

    stock_class: Any = locate(stock_impl) if isinstance(stock_impl, str) else stock_impl

    class PipelineDispatcher(stock_class):
        dispatches_on_model = True
        _load_feature_extractor = None  # loaded if there is one

        def __new__(cls, model: Any, **kwargs: Any) -> Any:
            if pipeline_class := getattr(model, "pipeline_class", None):
                return pipeline_class(model, **kwargs)
            if "feature_extractor" not in kwargs:
                raise ValueError(f"the {TASK} pipeline needs a feature_extractor for this model")
            return stock_class(model=model, **kwargs)

    task["impl"] = PipelineDispatcher
