"""The peak memory of synthesis and of greedy evaluation after `fuse`, at the sizes of the benchmarks."""

import pytest
import torch

from benchmarks.measure import measure_peak_bytes
from benchmarks.ocr_model import OCR, AttentionHead, ocr
from benchmarks.released_cases import SYNTHESIS
from benchmarks.released_models import Sizes, speechbrain_tacotron
from benchmarks.tacotron_model import create_nvidia_tacotron
from luong_fused import fuse, use_backend

from .cases import DEVICE

CASES = {
    "nvidia tacotron": (create_nvidia_tacotron, SYNTHESIS),
    "speechbrain tacotron": (speechbrain_tacotron, SYNTHESIS),  # its original takes the least memory
    "ocr": (ocr, OCR),
    "ocr gru": (lambda sizes: ocr(sizes, AttentionHead), OCR),
}
CUDA_BLOCK_SIZE = 512


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_inference_takes_at_most_one_and_a_half_times_the_memory_of_the_original(name, monkeypatch):
    create_model, workload = CASES[name]
    model, _, infer = create_model(Sizes(workload, DEVICE, torch.float32))
    if DEVICE == "cpu":  # the interpreter is too slow for these sizes, and a launch allocates nothing
        for method in ("run_steps", "run_copies"):
            monkeypatch.setattr(f"luong_fused.backends.triton.loop.KernelExecutor.{method}", lambda *_: None)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its workspaces would enlarge the baseline
    else:
        infer(model)  # cuBLAS allocates its workspace at the first call
    original_bytes = measure_peak_bytes(lambda: infer(model.eval()), CUDA_BLOCK_SIZE)
    assert "" in fuse(model).swapped
    with use_backend("triton"):
        assert measure_peak_bytes(lambda: infer(model), CUDA_BLOCK_SIZE) <= 1.5 * original_bytes
