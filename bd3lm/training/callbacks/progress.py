"""What the user sees of a run, and the guard against a loss that is no longer a number."""

import logging
import math
import time
from typing import Any

import lightning
import torch

from bd3lm import ranks
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.errors import Diverged
from bd3lm.model import Model
from bd3lm.models.experts import EXPERT_LOAD
from bd3lm.samplers.sampler import BD3LMSampler
from bd3lm.terminal import console, progress_bar, say
from bd3lm.training.lightning_setup import UNBOUNDED, TrainerSettings
from bd3lm.training.loggers import Loggers
from bd3lm.training.module import MONITORABLE

log = logging.getLogger(__name__)

_PLAIN_SECONDS = 15  # Between lines, where there is no terminal to draw a bar on.


class Progress(lightning.Callback):
    """Logs and shows progress. It reads the device every `log_every_n_steps` steps, and before a save."""

    def __init__(self, settings: TrainerSettings, logs: Loggers) -> None:
        self.logs = logs
        self.settings, self.show = settings, settings.enable_progress_bar and ranks.rank() == 0
        self._bar = progress_bar(self.show)
        self._pending: list[dict[str, torch.Tensor]] = []
        self._unmasked = self._segments = 0
        self._tokens, self._seconds, self._steps = 0, 0.0, 0
        self._mark = self._printed = time.perf_counter()

    @property
    def tokens_per_second(self) -> float:
        """Over whole steps after the first, without validation and saving."""
        return self._tokens / max(self._seconds, 1e-9)

    def restart_clock(self) -> None:
        self._mark = time.perf_counter()

    def _stop_clock(self) -> None:
        self._seconds += time.perf_counter() - self._mark
        self.restart_clock()

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._task = self._bar.add_task(
            "Training", total=_last_step(trainer), completed=trainer.global_step, note=""
        )
        self._bar.start()
        self.restart_clock()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._pending.append(outputs)
        stage = pl_module.data.steps.stage_at(batch.step)
        if _is_scheduled(pl_module) and stage.start == batch.step:
            log.info("From step %d on, the block size is %d.", batch.step, stage.objective.config.block_size)
        self._unmasked += sum(part.n_unmasked for part in batch.micro_batches)
        self._segments += sum(part.n_segments for part in batch.micro_batches)
        self._steps += 1
        if self._steps == 2:  # The first step pays for compiling and allocating.
            self._tokens, self._seconds = 0, 0.0
        self._tokens += batch.tokens
        if self._steps == 1 or trainer.global_step % self.settings.log_every_n_steps == 0:
            self.flush(trainer, pl_module)
        self._bar.update(self._task, completed=trainer.global_step, total=_last_step(trainer))

    def flush(self, trainer: lightning.Trainer, module: Any) -> None:
        """Log the steps since the last call. Every rank must call it."""
        if not self._pending:
            return
        loads = [step.pop(EXPERT_LOAD) for step in self._pending if EXPERT_LOAD in step]
        values = torch.stack([torch.stack(list(step.values())) for step in self._pending])
        metrics = dict(zip(self._pending[0], values.mean(0).tolist(), strict=True))
        for name, column in zip(self._pending[0], values.T, strict=True):
            if name.startswith("train_reward_"):  # NaN in a step to which that reward did not apply.
                metrics[name] = float(column.nanmean())
        self._stop_clock()
        unmasked, segments = map(sum, zip(*ranks.gather((self._unmasked, self._segments)), strict=True))
        self._pending, self._unmasked, self._segments = [], 0, 0
        step, loss = trainer.global_step, metrics["train_loss"]
        if not math.isfinite(loss + metrics["grad_norm"]):
            raise Diverged(
                f"The loss or its gradient turned NaN or infinite by step {step}. "
                "The last good checkpoint is kept; try a lower optim.lr."
            )
        trainer.callback_metrics.update({k: torch.tensor(v) for k, v in metrics.items() if k != "grad_norm"})
        metrics |= {
            "lr": module.optimizer.param_groups[0]["lr"],
            "tokens_per_second": self.tokens_per_second,
            "unmasked_share": unmasked / segments,
            **as_figures(module.totals()),
        }
        if _is_scheduled(module):
            metrics["block_size"] = module.loss.objective.config.block_size
        if loads:
            shares = torch.stack(loads).sum(0).cpu()
            shares /= shares.sum(1, keepdim=True)
            self.logs.expert_load(shares.tolist(), step)
            relative = shares * shares.shape[1]  # 1 is an even share.
            metrics |= {"expert_load_max": float(relative.max()), "expert_load_min": float(relative.min())}
        self.logs.metrics(metrics, step)
        last = _last_step(trainer)
        note = f"step {step}/{last or '?'}  loss {loss:.3f}  {self.tokens_per_second:,.0f} tokens/s"
        note += f"  reward {metrics['train_reward']:.3f}" if "train_reward" in metrics else ""
        self._bar.update(self._task, note=note)
        if self.show and not console.is_terminal and self._mark - self._printed > _PLAIN_SECONDS:
            left = (trainer.max_steps - step) * self._seconds / max(self._steps - 1, 1)
            say(f"{note}  {left // 60:.0f}:{int(left % 60):02} left" if last else note)
            self._printed = self._mark

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self.flush(trainer, pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        results = pl_module.results
        self.logs.metrics(results, trainer.global_step)
        shown = pl_module.summary_metrics() | {
            name: f"{value:.4g}" for name, value in logged(trainer).items()
        }
        if ranks.rank() == 0:
            line = "  ".join(f"{name} {value}" for name, value in shown.items())
            say(f"step {trainer.global_step}: {line}", "bold")
            if self.settings.shown_samples and pl_module.has_whole_ema:
                self._show_samples(pl_module.average, trainer.global_step)

    def _show_samples(self, model: Model, step: int) -> None:
        # MDLM fills a whole row for any length, which is too slow for a quick look at long ones.
        stepwise = model.config.block_size > 128 or not is_absorbing(model.config)
        stepwise &= not model.config.clean_causal
        sampler = BD3LMSampler(
            reveal="ar" if model.config.clean_causal else "bd3lm",
            length=min(model.config.length, 48),
            first_hitting=not stepwise,
            cuda_graph=False,  # Too few passes to pay for capturing and compiling.
            num_steps=64 if stepwise else None,
        )
        texts = [
            each.text for each in sampler.generate(model, num_samples=self.settings.shown_samples, seed=0)
        ]
        self.logs.texts("samples", texts, step)
        for text in texts:
            say("  | " + " ".join(text.split())[:300], "dim")

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if starts := [
            stage.start for stage in pl_module.data.steps.stages if stage.start >= trainer.global_step
        ]:
            log.warning("The run ended before step %d of training.block_size_schedule.", starts[0])

    def teardown(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        self._bar.stop()

    def on_exception(self, trainer: lightning.Trainer, pl_module: Any, exception: BaseException) -> None:
        self._bar.stop()


def _is_scheduled(module: Any) -> bool:
    return len(module.data.steps.stages) > 1


def _last_step(trainer: lightning.Trainer) -> int | None:
    """Return None until a budget has chosen it."""
    return None if trainer.max_steps == UNBOUNDED else trainer.max_steps


def as_figures(totals: dict[str, int]) -> dict[str, float]:
    """FLOPs outgrow the 64-bit integers that readers of JSON and logs have."""
    return {name: float(value) if name == "train_flops" else value for name, value in totals.items()}


def logged(trainer: lightning.Trainer) -> dict[str, float]:
    """Return the last value of all that callbacks and the objective have logged."""
    return {
        name: float(value)
        for name, value in trainer.callback_metrics.items()
        if name not in (*MONITORABLE, "train_loss")
    }
