"""The executor of a decoder's loop that also computes the logits."""

import torch

from ...kernels.launch_sequence import Buffers
from ...kernels.persistent_config import is_host_bound
from ..buffer_layout import create_steps_view
from ..program import Buffer, Gemm
from .loop import KernelExecutor

LOGITS = "logits"  # the name of the buffer


class TokenLoopExecutor(KernelExecutor):
    """Where the GPU is the limit, cuBLAS computes the logits between the separate launches."""

    def _run_separately(self, buffers: Buffers, steps: range) -> None:
        lowered, layout, tensors = self._loop.lowered, self._layout, self._tensors
        if is_host_bound(lowered.cycles_per_phase):
            return super()._run_separately(buffers, steps)

        def list_matrices(buffer: Buffer) -> list[torch.Tensor]:
            """Return the [rows, width] that `buffer` is at each step."""
            view = layout.views[buffer.name]
            entries = create_steps_view(tensors, view, 0, layout.count_entries(view, tensors)).flatten(1, -2).unbind()
            return [entries[(step + buffer.shift) % len(entries)] for step in range(steps.stop)]

        gemm = next(gemm for gemm in layout.program.loop if isinstance(gemm, Gemm) and gemm.out.name == LOGITS)
        logits, sources = list_matrices(gemm.out), [list_matrices(operand.source) for operand in gemm.operands]
        weight, bias = tensors["logit_weight"].T, tensors.get("logit_bias")

        def compute_logits(step: int) -> None:
            rows = sources[0][step] if len(sources) == 1 else torch.cat([source[step] for source in sources], 1)
            if bias is None:
                torch.mm(rows, weight, out=logits[step])
            else:
                torch.addmm(bias, rows, weight, out=logits[step])

        outputs = [phase.pointers[0] for phase in lowered.sequence.phases]
        index = [pointer and lowered.names[pointer.buffer_index] for pointer in outputs].index(LOGITS)
        return lowered.sequence.run_separately(buffers, steps, (index, compute_logits))
