"""Libraries that run the training loop themselves.

Just after the optimizer's step, their counters and schedulers are still one behind it. So each names the functions
whose return is a whole moment. Each also knows the lines that resume it, which is always by its own kind of file.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

NameOf = Callable[[object], str | None]


class Trainer(NamedTuple):
    module: str  # how the name of the module of `entry` ends
    entry: str  # the method that the user calls
    whole_moments: Callable[[dict[str, Any]], list[Any]]  # given that module's globals; the best first
    is_whole: Callable[[FrameType], bool]  # given one of them, as it returns
    resume: Callable[[str, Mapping[str, Any], NameOf], list[str]]  # given the trainer's name and the entry's locals


class Training(NamedTuple):
    trainer: Trainer
    frame: FrameType

    def returns_to_watch(self, reach: int) -> set[CodeType]:
        try:
            return {function.__code__ for function in self.trainer.whole_moments(self.frame.f_globals)[: reach + 1]}
        except (KeyError, AttributeError):  # a version that we do not know
            return set()

    def resume_code(self, variables: Mapping[str, Any], frames: list[FrameType]) -> list[str]:
        """Only in a snapshot."""
        arguments = self.frame.f_locals

        def name_of(value: object, scope: Mapping[str, Any] = variables) -> str | None:
            return next((name for name, each in scope.items() if each is value and not name.startswith("_")), None)

        if name := name_of(arguments["self"]):
            return self.trainer.resume(name, arguments, name_of)
        for frame in reversed(frames):
            if name := name_of(arguments["self"], frame.f_locals):
                return [f"%safe rescue {name}", *self.trainer.resume(name, arguments, name_of)]
        if model := name_of(arguments.get("model", self)):
            return self.trainer.resume(f"{model}.trainer", arguments, name_of)
        return []


def training_in(stack: list[FrameType]) -> Training | None:
    return next((each for each in _trainings(stack) if each.returns_to_watch(0)), None)


def _trainings(stack: list[FrameType]) -> Iterator[Training]:
    for frame in stack:
        for trainer in _TRAINERS:
            if frame.f_code.co_qualname == trainer.entry and str(frame.f_globals.get("__name__")).endswith(
                trainer.module
            ):
                yield Training(trainer, frame)


def _lightnings_moments(names: dict[str, Any]) -> list[Any]:
    """It resumes exactly only from the end of an epoch."""
    return [names["_FitLoop"].on_advance_end, names["_TrainingEpochLoop"].on_advance_end]


def _is_whole_in_lightning(frame: FrameType) -> bool:
    """Gradients that are still being summed are not in its files. After the last batch, the epoch's end is near."""
    if frame.f_code.co_qualname.startswith("_FitLoop."):
        return True
    loop = frame.f_locals["self"]
    return not (loop._should_accumulate() or loop.batch_progress.is_last_batch)


def _resume_lightning(name: str, arguments: Mapping[str, Any], name_of: NameOf) -> list[str]:
    trainer = arguments["self"]
    path = f"rescued-step-{trainer.global_step}.ckpt"
    passed = [name_of(arguments["model"]) or f"{name}.lightning_module"]
    if trainer.datamodule is not None:
        passed.append(f"datamodule={name_of(trainer.datamodule) or f'{name}.datamodule'}")
    else:
        for parameter, attribute in (("train_dataloaders", "train_dataloader"), ("val_dataloaders", "val_dataloaders")):
            if arguments[parameter] is not None:
                passed.append(f"{parameter}={name_of(arguments[parameter]) or f'{name}.{attribute}'}")
    passed.append(f"ckpt_path={path!r}")
    if "weights_only" in arguments:  # the file is the user's own, and may hold any hyperparameter
        passed.append("weights_only=False")
    return [f"{name}.save_checkpoint({path!r})", f"{name}.fit({', '.join(passed)})"]


def _resume_hugging_face(name: str, arguments: Mapping[str, Any], _: NameOf) -> list[str]:
    """Its public `save_model` leaves out the optimizer."""
    trainer = arguments["self"]
    path = os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    return [
        *([f"{name}.args.save_only_model = False"] if trainer.args.save_only_model else []),
        f"{name}._save_checkpoint({name}.model, None)",
        f"{name}.train(resume_from_checkpoint={path!r})",
    ]


_TRAINERS = (
    Trainer(".trainer.trainer", "Trainer.fit", _lightnings_moments, _is_whole_in_lightning, _resume_lightning),
    Trainer(
        "transformers.trainer",
        "Trainer.train",
        lambda names: [names["Trainer"]._maybe_log_save_evaluate],
        lambda _: True,
        _resume_hugging_face,
    ),
)
