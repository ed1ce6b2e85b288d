"""Loads the checkpoints that an objective names as its frozen networks, such as a teacher."""

import os
from typing import TYPE_CHECKING

import torch

from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.loading import find
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.network import Network

if TYPE_CHECKING:
    from bd3lm.model import Model


def find_frozen(checkpoint: str | os.PathLike[str]) -> tuple[Checkpoint, Tokenizer]:
    try:
        return find(checkpoint)
    except UserError as error:
        raise UserError(f"The objective cannot load its frozen network {checkpoint}. {error}") from error


def load_frozen(
    student: "Model", checkpoint: str | os.PathLike[str] | None = None, device: torch.device | None = None
) -> Network:
    """Load a teacher for `Objective.frozen_networks`. It must be able to read the student's batches."""
    if checkpoint is None:
        raise UserError(
            f"Only a training run has starting weights, which are algo={student.config.algo}'s teacher."
        )
    backend, dtype = student.network.attn_backend, next(student.parameters()).dtype
    saved, tokenizer = find_frozen(checkpoint)
    teacher = saved.build(type(student), saved.config, tokenizer, backend, device or student.device, dtype)
    ours, theirs = student.config, teacher.config
    if not teacher.tokenizer.has_vocabulary_of(student.tokenizer):
        raise UserError(
            f"{checkpoint} has another tokenizer than this model. Set data.tokenizer to its model folder."
        )
    for name in ("vocab_size", "mask_id", "shifted", "clean_causal", "process"):
        if (other := getattr(theirs, name)) != (own := getattr(ours, name)):
            raise UserError(
                f"{checkpoint} (algo={theirs.algo}) cannot read the batches of algo={ours.algo}: "
                f"it has {name}={other}, not {own}."
            )
    if (context := BACKBONES[theirs.backbone].context(theirs)) < ours.length:
        raise UserError(
            f"{checkpoint} sees only {context} tokens, which is less than model.length={ours.length}."
        )
    return teacher.network.as_frozen()
