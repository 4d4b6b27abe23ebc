"""Run under torchrun: the gradients of DDP and of fully_shard equal the reference's on the whole batch."""

import copy
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import luong_fused
from luong_fused import compat

from . import peers


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4)
        self.layers = nn.ModuleList(luong_fused.LuongAttention(score, 4) for score in ("dot", "general", "concat"))
        # Each has a bias that cancels in the softmax.
        self.chatbot, self.translation = compat.chatbot.Attn("general", 4), peers.BahdanauAttention(4)
        parts = luong_fused.LocationAttention(4, kernel_size=3), luong_fused.AttentionalState(4, 4, 4)
        self.decoder = luong_fused.AttentionDecoder(nn.LSTMCell(8, 4), *parts)

    def forward(self, source):
        memory = self.encoder(source)
        query, time_first = memory[:, 0], memory.transpose(0, 1)
        for step in [layer.bind(memory) for layer in self.layers] * 3:
            query = query + step(query)[0]
            query = (
                query
                + (self.chatbot(query[None], time_first) @ memory + self.translation(query[:, None], memory)[0])[:, 0]
            )
            query = query.tanh()
        return query.square().mean() + self.decoder(source, memory)[0].square().mean()


def sharded(model):
    """Each of these has its parameters only while it is being called."""
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.layers[1:], model.translation.Ua, model.chatbot.attn, model.decoder.cells[0], model):
        fully_shard(part, mesh=mesh)
    return model


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for spread in (nn.parallel.DistributedDataParallel, sharded):
        torch.manual_seed(0)
        model = Model().double()
        whole = copy.deepcopy(model)
        assert luong_fused.fuse(model).swapped
        parallel = spread(model)
        for source in torch.randn(2, 4, 5, 4, dtype=torch.float64):  # an unused parameter fails in the second round
            parallel(source.chunk(2)[distributed.get_rank()]).backward()
            with luong_fused.use_backend("reference"):
                whole(source).backward()
        found = [p.grad.full_tensor() if spread is sharded else p.grad for p in model.parameters()]
        torch.testing.assert_close(found, [p.grad for p in whole.parameters()])
    print("gradients match", flush=True)
    distributed.barrier()
    # After fully_shard, gloo's threads outlive the group and at times abort the interpreter as it shuts down.
    os._exit(0)
