"""Runs the torch network: one job for each core on a CPU, and batches of similar length on a GPU."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from airealnet.contexts import Job, ModelOutputs
from airealnet.int8 import product_thread_count
from airealnet.network import AIRealNet
from airealnet.precision import FastPath, Precision
from audio_airealnet import SAMPLE_RATE_HZ

GPU_BATCH_JOBS = 32
BUCKET_SAMPLES = SAMPLE_RATE_HZ


def create_worker_pool(worker_count: int) -> ThreadPoolExecutor:
    """Start workers in which torch is single-threaded. Parallelism across clips is faster than within a clip."""
    barrier = threading.Barrier(worker_count + 1)

    def limit_to_one_thread() -> None:
        torch.get_num_threads()  # A thread's first call would otherwise reset its thread count later.
        torch.set_num_threads(1)
        barrier.wait()

    caller_thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(worker_count, "score")
    for _ in range(worker_count):
        pool.submit(limit_to_one_thread)
    barrier.wait()
    torch.set_num_threads(caller_thread_count)  # The setting is also the default for new threads.
    return pool


class CpuRunner:
    """Runs each job alone and unpadded, so that its output is independent of other jobs."""

    def __init__(self, network: AIRealNet, precision: Precision) -> None:
        self.network = network.eval()
        self.fast_path = FastPath(network, precision)
        self.core_count = torch.get_num_threads()
        self.capacity = self.core_count + 1
        self._pool_lock = threading.Lock()

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return create_worker_pool(self.core_count)

    def run(self, jobs: list[Job]) -> list[ModelOutputs]:
        if len(jobs) < self.core_count and self.fast_path.uses_torch_threads:
            return [self._run_job(job) for job in jobs]
        # torch's threads would spin on the cores that the int8 products need, so the rest runs on one.
        thread_count = max(1, self.core_count // len(jobs))
        return [future.result() for future in [self.submit(job, thread_count) for job in jobs]]

    def submit(self, job: Job, thread_count: int = 1) -> Future[ModelOutputs]:
        with self._pool_lock:
            return self._pool.submit(self._run_job, job, thread_count)

    def _run_job(self, job: Job, thread_count: int = 1) -> ModelOutputs:
        product_thread_count.set(thread_count)
        waveforms, spans = (torch.from_numpy(array)[None] for array in job)
        with self.fast_path.activate():
            return torch.cat(self.network(waveforms, None, spans), -1)[0].numpy()


class BatchRunner:
    """One thread feeds the device with the pending jobs, masked so that padding has no effect."""

    capacity = GPU_BATCH_JOBS

    def __init__(self, network: AIRealNet, precision: Precision) -> None:
        self.network = network.eval()
        self.fast_path = FastPath(network, precision)
        self.device = self.fast_path.device
        self._worker = ThreadPoolExecutor(1, "score")
        self._lock = threading.Lock()
        self._pending: list[tuple[Job, Future[ModelOutputs]]] = []

    def run(self, jobs: list[Job]) -> list[ModelOutputs]:
        waveforms, spans = (
            pad_sequence([torch.from_numpy(array) for array in arrays], batch_first=True).to(self.device)
            for arrays in zip(*jobs, strict=True)
        )
        # Bucketing limits the number of shapes, for each of which the GPU's libraries select kernels again.
        waveforms = F.pad(waveforms, (0, -waveforms.shape[1] % BUCKET_SAMPLES))
        sample_counts = [len(job.waveform) for job in jobs]
        lengths = None if min(sample_counts) == waveforms.shape[1] else torch.tensor(sample_counts, device=self.device)
        with self.fast_path.activate():
            outputs = torch.cat(self.network(waveforms, lengths, spans), -1).cpu().numpy()
        return [output[: len(job.fractions)] for output, job in zip(outputs, jobs, strict=True)]

    def submit(self, job: Job) -> Future[ModelOutputs]:
        future: Future[ModelOutputs] = Future()
        with self._lock:
            self._pending.append((job, future))
        self._worker.submit(self._run_oldest_bucket)
        return future

    def _run_oldest_bucket(self) -> None:
        with self._lock:
            buckets = [(len(job.waveform) - 1) // BUCKET_SAMPLES for job, _ in self._pending]
            indices = [index for index, bucket in enumerate(buckets) if bucket == buckets[0]][:GPU_BATCH_JOBS]
            batch = [self._pending.pop(index) for index in reversed(indices)]
        if not batch:
            return
        try:
            outputs = self.run([job for job, _ in batch])
        except Exception as error:  # The callers wait in other threads.
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), output in zip(batch, outputs, strict=True):
                future.set_result(output)


def create_runner(network: AIRealNet, precision: Precision) -> CpuRunner | BatchRunner:
    """Return the runner for the device that holds `network`."""
    is_on_cpu = next(network.parameters()).device.type == "cpu"
    return CpuRunner(network, precision) if is_on_cpu else BatchRunner(network, precision)
