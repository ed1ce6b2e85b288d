"""Self-conditioning in training: a first pass without gradients stands in for the sampler's previous pass."""

from dataclasses import replace

import torch

from bd3lm.diffusion.processes.base import Process
from bd3lm.diffusion.streams import NoisedBatch
from bd3lm.models.network import Network


@torch.no_grad()
def with_previous_pass(network: Network, batch: NoisedBatch, process: Process) -> NoisedBatch:
    """Give half of the rows the network's own prediction of each unknown token.

    The other rows get none, as the first pass of a block does. Under masking, the unknown tokens are the
    masks. Under another process, they are all that the noise can reach.
    """
    targets, hidden = batch.all_targets, torch.cat(network(batch).hidden)
    expected = network.head.map(network.expected_embedding, hidden)  # (n, hidden size)
    is_unknown = targets.noisy == network.config.mask_id if process.absorbing else targets.rate > 0
    is_conditioned = torch.rand(len(batch.tokens), device=hidden.device) < 0.5
    nothing = expected.new_zeros(*batch.tokens.shape, expected.shape[1])
    torch.clear_autocast_cache()  # Weights that were cast without gradients would get none in the next pass.
    return replace(
        batch, previous=batch.put(nothing, expected, is_unknown & is_conditioned[batch.target_rows])
    )
