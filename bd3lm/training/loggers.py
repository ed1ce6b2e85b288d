"""The loggers of a run: CSV, TensorBoard, and Weights & Biases."""

import contextlib
import csv
import hashlib
import importlib.util
import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from bd3lm import ranks
from bd3lm.errors import UserError
from bd3lm.settings import Name, Settings
from bd3lm.terminal import printable


class LogSettings(Settings):
    section = "logging"

    tensorboard: bool
    wandb_project: Name | None

    def model_post_init(self, context: Any) -> None:
        if self.wandb_project is not None and importlib.util.find_spec("wandb") is None:
            raise UserError("logging.wandb_project needs wandb: install bd3lm with the `wandb` extra.")


class Loggers:
    """Only rank 0 writes."""

    def __init__(self, settings: LogSettings, folder: Path, config: dict[str, Any]) -> None:
        self.settings, self.folder, self.config = settings, folder, config

    @cached_property
    def loggers(self) -> list[Logger]:
        folder = self.folder
        loggers: list[Logger] = [CSVLogger(folder, name="logs")]  # A new version_N for each resume.
        if self.settings.tensorboard:
            loggers.append(TensorBoardLogger(folder, name="tensorboard", version="", default_hp_metric=False))
        if self.settings.wandb_project is not None:
            identity = hashlib.sha256(str(folder.resolve()).encode()).hexdigest()[:16]
            loggers.append(WandbLogger(save_dir=folder, project=self.settings.wandb_project, id=identity))
        return loggers

    @property
    def _writers(self) -> list[Logger]:
        return self.loggers if ranks.rank() == 0 else []

    def start(self, step: int) -> None:
        for logger in self._writers:
            logger.log_hyperparams(self.config)
            if isinstance(logger, TensorBoardLogger):
                _add_texts(logger, "settings", [json.dumps(self.config, indent=2, ensure_ascii=False)], step)

    def metrics(self, values: Mapping[str, Any], step: int, prefix: str = "") -> None:
        numbers = {prefix + key: value for key, value in values.items() if isinstance(value, int | float)}
        for logger in self._writers:
            logger.log_metrics(numbers, step)
            logger.save()

    def expert_load(self, shares: list[list[float]], step: int) -> None:
        """Add a line for each layer to a table beside `metrics.csv`. As metrics they would be thousands."""
        for logger in self._writers[:1]:
            path = Path(logger.log_dir or "", "expert_load.csv")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", newline="") as file:
                writer = csv.writer(file)
                if not file.tell():
                    writer.writerow(["step", "layer", *(f"expert_{n}" for n in range(len(shares[0])))])
                writer.writerows([step, n, *(f"{x:.4g}" for x in row)] for n, row in enumerate(shares))

    def texts(self, name: str, texts: Sequence[str], step: int) -> None:
        for logger in self._writers:
            if isinstance(logger, TensorBoardLogger):
                _add_texts(logger, name, texts, step)
            elif isinstance(logger, WandbLogger):
                logger.log_text(name, ["text"], [[printable(text)] for text in texts], step=step)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keep the loggers open. They outlast training, for the results of `then=`."""
        status = "failed"
        try:
            yield
            status = "success"
        finally:
            for logger in self._writers if "loggers" in vars(self) else ():
                logger.finalize(status)
                if isinstance(logger, WandbLogger):  # Or a sweep's next job would log into this run.
                    logger.experiment.finish()


def _add_texts(logger: TensorBoardLogger, name: str, texts: Sequence[str], step: int) -> None:
    """Log texts to TensorBoard. It shows Markdown, in which indented text is plain."""
    blocks = (textwrap.indent(printable(text), "    ", lambda line: True) for text in texts)
    logger.experiment.add_text(name, "\n\n---\n\n".join(blocks), step)
