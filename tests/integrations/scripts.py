"""The task as a user of each framework would write it. These run in processes of the `Stage`."""

import itertools
import logging
import os
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from types import SimpleNamespace

import lightning
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler

import collabopt
from collabopt.integrations import accelerate as for_accelerate
from collabopt.integrations import lightning as for_lightning
from collabopt.integrations import transformers as for_trainer
from tests.integrations.task import BATCH, RATE, WARMUP, Net, dataset, make_optimizer, make_scheduler

ROUNDS = []
HALVES = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
"""With Lightning's names for them."""


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def swarm_options(recipe):
    return {
        "peer": collabopt.Peer(recipe.initial_peers),
        "run_id": "run",
        "on_round": ROUNDS.append,
        **recipe.swarm,
    }


def own_optimizer(recipe, model):
    """What the script gives its framework."""
    if recipe.way != "direct":
        return make_optimizer(model)
    model.to(recipe.device)
    options = {"batch_size_per_step": BATCH * recipe.accumulate, **swarm_options(recipe)}
    kind = collabopt.DDPOptimizer if ranks() > 1 else options.pop("inner", collabopt.CollaborativeOptimizer)
    return kind(model, make_optimizer(model), **options)


def is_over(recipe, optimizer):
    return recipe.rounds is not None and optimizer.local_epoch >= recipe.rounds


def build_trainer(recipe, model, optimizer=None, **arguments):
    args = transformers.TrainingArguments(
        recipe.folder,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=recipe.accumulate,
        train_sampling_strategy="sequential",
        max_steps=recipe.steps,
        learning_rate=RATE,
        warmup_steps=WARMUP,
        max_grad_norm=recipe.clip or 0,
        bf16=recipe.precision == "bf16",
        fp16=recipe.precision == "fp16",
        logging_steps=1,
        use_cpu=recipe.device == "cpu",
        disable_tqdm=True,
        **{
            "save_strategy": "steps" if recipe.save_at else "no",
            "save_steps": recipe.save_at or 1,
            **arguments,
        },
    )
    data = dataset(recipe)
    trainer = transformers.Trainer(
        model, args, train_dataset=data, eval_dataset=data, optimizers=(optimizer, None)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if recipe.precision == "scaled":
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    return trainer


def with_trainer(recipe, model):
    trainer, swarm = build_trainer(recipe, model), None
    trainer.optimizer = own_optimizer(recipe, model)
    if recipe.way == "collaborate":
        swarm = for_trainer.collaborate(trainer, max_rounds=recipe.rounds, **swarm_options(recipe))
    elif recipe.way == "direct":
        swarm = trainer.optimizer

        class Stop(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop |= is_over(recipe, swarm)

        trainer.add_callback(Stop)
    trainer.train(recipe.resume_from and f"{recipe.folder}/checkpoint-{recipe.resume_from}")
    return swarm, [record for record in trainer.state.log_history if "loss" in record]


def with_accelerate(recipe, model):
    precision = recipe.precision if recipe.precision in HALVES else "no"
    accelerator = Accelerator(
        cpu=recipe.device == "cpu", gradient_accumulation_steps=recipe.accumulate, mixed_precision=precision
    )
    if recipe.precision == "scaled":
        accelerator.scaler = torch.amp.GradScaler("cpu")
    swarm = optimizer = own_optimizer(recipe, model)
    follows_run = recipe.way == "collaborate" and recipe.rounds is not None
    scheduler = None if follows_run else make_scheduler(optimizer, recipe.steps * ranks())
    loader = DataLoader(dataset(recipe), BATCH)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if recipe.way == "collaborate":
        options = {"max_grad_norm": recipe.clip, **swarm_options(recipe)}
        if follows_run:
            options["scheduler"] = partial(make_scheduler, length=updates_in(recipe))
        swarm = for_accelerate.collaborate(accelerator, model, optimizer, **options)
    if step := recipe.resume_from or 0:
        accelerator.load_state(f"{recipe.folder}/checkpoint-{step}")
    batches = (batch for _ in itertools.count() for batch in loader)
    for batch in itertools.islice(batches, step * recipe.accumulate, None):
        if step >= recipe.steps or (recipe.way == "collaborate" and is_over(recipe, swarm)):
            break
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if recipe.way != "collaborate" and recipe.clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), recipe.clip)
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and (step := step + 1) == recipe.save_at:
            accelerator.save_state(f"{recipe.folder}/checkpoint-{step}")
        if recipe.way == "direct" and is_over(recipe, swarm):
            break
    return None if recipe.way == "plain" else swarm, []


def updates_in(recipe):
    return recipe.rounds * recipe.swarm.get("sync_every", 1)


class Module(lightning.LightningModule):
    def __init__(self, recipe, net):
        super().__init__()
        self.recipe, self.net = recipe, net

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        recipe = self.recipe
        optimizer = own_optimizer(recipe, self.net)
        length = updates_in(recipe) if recipe.way == "collaborate" and recipe.rounds else recipe.steps
        return [optimizer], [{"scheduler": make_scheduler(optimizer, length), "interval": "step"}]

    def on_train_batch_end(self, *_):
        if self.recipe.way == "direct":
            self.trainer.should_stop = is_over(self.recipe, self.optimizers())

    def train_dataloader(self):
        data = dataset(self.recipe)
        sampler = DistributedSampler(data, self.trainer.world_size, self.global_rank, shuffle=False)
        return DataLoader(data, BATCH, sampler=sampler)


def build_lightning(recipe, **arguments):
    saving = ModelCheckpoint(
        recipe.folder,
        "checkpoint-{step}",
        None,
        save_top_k=-1,
        auto_insert_metric_name=False,
        every_n_train_steps=recipe.save_at or 0,
    )
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    scaled.forward_context = torch.enable_grad  # scaling alone, so that fp32 stays the reference
    return lightning.Trainer(
        **{
            "accelerator": recipe.device,
            "devices": ranks(),
            "strategy": "ddp" if ranks() > 1 else "auto",
            **arguments,
        },
        max_steps=recipe.steps,
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=recipe.clip,
        precision=HALVES.get(recipe.precision),
        plugins=[scaled] if recipe.precision == "scaled" else [],
        callbacks=[saving, LearningRateMonitor()],
        logger=CSVLogger(recipe.folder),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def with_lightning(recipe, model):
    trainer = build_lightning(recipe)
    if recipe.way == "collaborate":
        for_lightning.collaborate(trainer, max_rounds=recipe.rounds, **swarm_options(recipe))
    resume = recipe.resume_from and f"{recipe.folder}/checkpoint-{recipe.resume_from}.ckpt"
    trainer.fit(Module(recipe, model), ckpt_path=resume)
    return None if recipe.way == "plain" else trainer.optimizers[0], [dict(trainer.callback_metrics)]


def train(recipe):
    model, warnings = Net(recipe), StringIO()
    logging.getLogger("collabopt").addHandler(logging.StreamHandler(warnings))
    swarm, logs = globals()[f"with_{recipe.framework}"](recipe, model)
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    outcome = SimpleNamespace(weights=weights, batches=model.batches, dtypes=model.dtypes, logs=logs)
    outcome.devices = model.devices
    outcome.warnings, outcome.rounds = warnings.getvalue(), ROUNDS
    if swarm is not None:
        outcome.epoch, outcome.alive = swarm.local_epoch, swarm.is_alive()
        outcome.last_round = getattr(swarm, "last_round", None)
        swarm.shutdown()
    return outcome


def example(path, arguments):
    """What the script prints."""
    sys.argv = [str(path), *map(str, arguments)]
    with redirect_stdout(StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()
