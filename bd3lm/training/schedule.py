"""`training.block_size_schedule`: a curriculum of block sizes."""

from dataclasses import replace
from typing import Any

from bd3lm.diffusion.compatibility import with_noise
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.settings import Settings


class BlockSizeSchedule(Settings):
    """Each pair is a number of finished steps, and the block size from then on."""

    section = "training"

    block_size_schedule: list[Any] | None = None

    def model_post_init(self, context: Any) -> None:
        last = -1
        for pair in self.block_size_schedule or ():
            is_pair = isinstance(pair, list) and list(map(type, pair)) == [int, int]
            if not is_pair or pair[0] <= last or pair[1] < 1:
                raise UserError(
                    f"training.block_size_schedule cannot have {pair} there. It takes pairs of a step and a "
                    "block size, with rising steps, as in [[0,4],[500,16]]."
                )
            last = pair[0]

    def configs(self, config: ModelConfig) -> dict[int, ModelConfig]:
        """Return the model's config at each of the sizes, by the step at which that begins."""
        configs = {}
        for step, size in self.block_size_schedule or ():
            try:
                resized = replace(config, block_size=size)
                configs[step] = with_noise(resized, config.noise, config.noise_options, has_prompts=False)
            except UserError as error:
                raise UserError(f"training.block_size_schedule, from step {step}: {error}") from None
        return configs
