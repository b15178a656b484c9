"""`fit` as a run: from a dataset and settings to a folder with a model and a record."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...data import Dataset, Images, concat
from ...data.names import some
from ...data.resizing import Resizing
from ...hub.names import resolve_lm
from ...model import Classifier, save_model
from ...model.backbones import own_input, own_size, pretrained_name
from ...model.parts import Familiarity
from ...model.ridge import units_in_class
from ...records import Metrics
from ...runs import Run, finish, open_run
from ...runs.inputs import save_inputs, save_predictions
from ...runs.keys import Key, closed_form_key
from ...system.devices import choose_device, precision_name
from ...system.errors import UserError, note
from ...system.files import digest
from ...text.controls import derangement
from ...train.features import features_of
from .doubtful import write_doubtful
from .familiarity import landmarks_of
from .head import Head, examples_of, fit_head
from .images import Pile, as_asked, drawn_shots, others_only, pile_for, whole_dataset
from .label_next import labelling_order, write_label_next
from .prior import TextEncoder, directions_between, language_of, require_meaning, require_told_apart, sentences_for
from .scores import cross_validated, scored
from .settings import BACKBONE, Fitting, require_consistent

# These are in each run's key: raise one with any change to the model that given images get.
SOLVER = 2  # where every image has a label, and every class an image
WIDER_SOLVER = 3  # for the other runs
FEW_LABELS = 1000  # up to this many are cross-validated


class Job(NamedTuple):
    """A run's inputs, once they are known to make sense."""

    data: Dataset
    train: Images
    unlabelled: Images
    whole: Dataset  # as it was read
    language: TextEncoder | None
    sentences: list[list[str]]  # for each class
    backbone: str
    size: int
    resizing: Resizing


def frozen_model(backbone: str, size: int, classes: list[str], resizing: Resizing | None = None) -> Classifier:
    """A pretrained backbone, under a linear head that is still to be filled. By default it has its own resizing."""
    resizing = resizing or own_input(backbone).resizing
    spec = {"method": "fit", "backbone": backbone, "image_size": size, "stored_size": size, "classes": classes}
    return Classifier(spec | {"freeze": True, "linear": True, "resizing": resizing._asdict()}, pretrained=True).eval()


def bare_classes(data: Dataset, train: Images) -> list[str]:
    """The classes with no training image."""
    shown = set(train.labels.tolist())
    return [name for label, name in enumerate(data.classes) if label not in shown]


def job_for(args: Fitting, data: Dataset, pile: Pile | None) -> Job:
    classes = data.classes
    if len(classes) < 2:
        raise UserError(f"a classifier needs two or more classes, and has {some(classes)}: add some with --classes")
    train = data.train.take(drawn_shots(data.train, args))
    nothing = train.take(torch.arange(0))
    pool = others_only(pile.images, train, data.test) if pile and len(pile.images) else nothing
    if 0 < len(pool) < len(classes):
        note("--unlabelled has fewer new images than there are classes, and is not used")
        pool = nothing

    shown = set(train.labels.tolist())
    bare = bare_classes(data, train)
    if not args.text and (bare or args.ignore):
        need = f"these classes have no training images: {some(bare)}" if bare else "--ignore is given in words"
        raise UserError(f"--no-text cannot be used, since {need}")
    if len(shown) == 1 and not len(pool):
        only = classes[shown.pop()]
        note(f"the images of {only!r} are not used, since no other class has any to tell them from: add some")
        train = nothing

    backbone = pretrained_name(args.backbone)
    language = language_of(backbone, args.lm, choose_device(args.device), args.lm_rand) if args.text else None
    if args.text and not language:
        lack = f"--backbone {backbone} has neither a text tower nor an ImageNet head"
        if bare or args.ignore:
            raise UserError(f"{lack}, so it cannot read {some(bare) or '--ignore'}: use {BACKBONE}")
        note(f"{lack}: fitting on the labels alone")
    if not language and units_in_class(train.labels, train.units).max() == 1:
        note("with no text and one example a class, nothing can calibrate the probabilities: do not rely on them")
    sentences = sentences_for(data, args.descriptions) if language else []
    size = args.image_size or own_size(backbone)
    resizing = args.resizing or own_input(backbone).resizing
    return Job(data, train, pool, pile.whole if pile else data, language, sentences, backbone, size, resizing)


def is_cross_validated(args: Fitting, job: Job) -> bool:
    """Where few labels have no test split of their own, and some class has an example to spare."""
    images = concat([job.train, job.data.test])
    has_own_test = job.data.official_split and not args.no_test
    if has_own_test or args.val_fraction or not len(job.train) or len(images) > FEW_LABELS:
        return False
    return bool(units_in_class(images.labels, images.units).max() > 1)


def key_of(args: Fitting, job: Job) -> Key:
    chosen = {
        "shots": args.shots,
        "unlabelled_images": len(job.unlabelled) or None,
        "no_text": not args.text or None,
        "ignore": " / ".join(map(", ".join, args.ignore)) or None,
    }
    settings = {
        "method": "fit",
        "solver": WIDER_SOLVER if len(job.unlabelled) or bare_classes(job.data, job.train) else SOLVER,
        "preset": None,
        "seed": args.seed,
        **chosen,
        "train_images": len(job.train),
        "backbone": job.backbone,
        "image_size": job.size,
        "resizing": list(job.resizing),
        "val_fraction": args.val_fraction,
        "limit": args.limit or 0,
        "cross_validated": is_cross_validated(args, job),
    }
    if job.language:
        settings["text_hash"] = digest(job.sentences, args.ignore)
        settings["text_control"] = args.text_control
        settings["lm_rand"] = args.lm_rand
        if job.language.uses_lm:
            settings["lm"] = resolve_lm(args.lm)
    changed = [name for name, value in chosen.items() if value is not None]
    return closed_form_key(settings, changed, job.data, [job.train, job.unlabelled])


def words_of(args: Fitting, job: Job) -> dict[str, Any]:
    """The arguments of `fit_head` that come from language."""
    if not job.language:
        return {}
    text = job.language.vectors(job.data.classes, job.sentences)
    if not args.lm_rand:
        bare = bare_classes(job.data, job.train)
        undescribed = {name for name, own in zip(job.data.classes, job.sentences) if not own}
        require_told_apart(text, job.data.classes, bare)
        require_meaning([name for name in bare if name in undescribed], job.language, args.lm)
    if args.text_control:
        text = text[derangement(len(text), args.seed)]
    words = {"text": text, "text_scale": job.language.scale}
    if args.ignore:
        words["ignore"] = torch.cat([directions_between(phrases, job.language) for phrases in args.ignore])
    return words


class Features(NamedTuple):
    train: Tensor
    unlabelled: Tensor
    test: Tensor


def keep_model(run: Run, job: Job, model: Classifier, head: Head, features: Features, words: dict[str, Any]) -> None:
    """Save the model with its landmarks for --abstain, and write doubtful.csv and label-next.csv."""
    train = job.train
    examples, _ = examples_of(features.train, train.labels, units=train.units, **words)
    guesses = head(features.unlabelled).argmax(1)
    if len(train.labels.unique()) > 1:
        run.env["doubtful_labels"] = write_doubtful(run.folder, examples, train, job.data.classes)
    else:
        examples, _ = examples_of(features.unlabelled, guesses, **words)
    is_in_arrays = len(job.whole.train) and job.whole.train.items.ndim > 1  # so that no file can list its images
    if len(job.unlabelled) and not is_in_arrays:
        order = labelling_order(features.train, features.unlabelled)
        names = [(job.data.wnids or job.data.classes)[guess] for guess in guesses[order].tolist()]
        write_label_next(run.folder, job.unlabelled.take(order), names, job.whole)

    landmarks, threshold = landmarks_of(examples)
    model.familiar = Familiarity(*landmarks.shape)
    model.familiar.load_state_dict({"landmarks": landmarks, "threshold": torch.tensor(threshold)})
    model.spec["landmarks"] = len(landmarks)
    model.head.load_state_dict({"weight": head.weight, "bias": head.bias})
    save_model(model, run.folder, neighbours=sorted(run.final_folder.parent.iterdir()))


def score_on_test(run: Run, job: Job, head: Head, features: Features, words: dict[str, Any]) -> Metrics:
    """With text alone and labels alone beside it, where they differ from the fit."""
    train = job.train
    predicted = head(features.test).argmax(1)
    save_predictions(run.folder, predicted)
    others = {}
    if words and (len(train) or len(job.unlabelled)):
        others["text_alone"] = fit_head(features.train[:0], train.labels[:0], **words)
    if (words or len(job.unlabelled)) and len(train.labels.unique()) == len(job.data.classes):
        others["labels_alone"] = fit_head(features.train, train.labels, units=train.units)
    beside = {name: scored(other(features.test).argmax(1), job.data) for name, other in others.items()}
    return scored(predicted, job.data) | beside


def score_by_folds(args: Fitting, job: Job, features: Features, words: dict[str, Any]) -> Metrics:
    """Over the training and test images together. Each fold is fitted as the run is, from the start."""
    images = concat([job.train, job.data.test])
    every = torch.cat([features.train, features.test])

    def predict(is_scored: Tensor) -> Tensor:
        rows = (~is_scored).nonzero()[:, 0]
        rows = rows[drawn_shots(images.take(rows), args)]
        known = images.take(rows)
        classes = torch.arange(len(job.data.classes)) if words else known.labels.unique()
        if len(classes) < 2:
            return classes.expand(int(is_scored.sum()))
        labels = torch.searchsorted(classes, known.labels)
        head = fit_head(every[rows], labels, unlabelled=features.unlabelled, units=known.units, **words)
        return classes[head(every[is_scored]).argmax(1)]

    return cross_validated(images, predict)


def fit_and_score(run: Run, args: Fitting, job: Job, keeps_model: bool) -> Metrics:
    words = words_of(args, job)
    model = frozen_model(job.backbone, job.size, job.data.classes, job.resizing).to(run.device)
    features = Features(
        train=features_of(model, job.train, run.precision),
        unlabelled=features_of(model, job.unlabelled, run.precision),
        test=features_of(model, job.data.test),
    )
    head = fit_head(features.train, job.train.labels, unlabelled=features.unlabelled, units=job.train.units, **words)
    if len(job.unlabelled) and not head.clustered:
        note("the unlabelled images could do harm, as when most are of a few classes, so they do not change the head")
    run.env |= {"text_weight": head.text_weight}
    run.env["precision"] = precision_name(run.precision)
    save_inputs(run.folder, args, [job.train, job.unlabelled], job.data.as_read)
    if keeps_model:
        keep_model(run, job, model, head, features, words)

    metrics: Metrics = score_on_test(run, job, head, features, words) if len(job.data.test) else {"accuracy": None}
    if run.config["cross_validated"]:
        metrics["cross_validated"] = score_by_folds(args, job, features, words)
    return metrics


def fit_or_reuse(args: Fitting, data: Dataset, pile: Pile | None = None, keeps_model: bool = True) -> Run:
    """The finished run on `data.train`, or on `args.shots` images of each of its classes."""
    job = job_for(args, data, pile)
    tags = [] if args.shots is None else [f"{args.shots}shots"]
    if not args.text:
        tags.append("notext")
    with open_run(cast(Any, args), "fit", key_of(args, job), tags) as run:
        if not run.is_finished:
            finish(run, fit_and_score(run, args, job, keeps_model))
    if keeps_model and not (run.folder / "model.json").exists():
        return fit_or_reuse(replace(args, overwrite=True), data, pile)
    return run


def run_fit(args: Fitting) -> Run:
    """All that `langguide fit` does but print."""
    require_consistent(args)
    whole = whole_dataset(args)
    data = as_asked(whole, args)
    return fit_or_reuse(args, data, pile_for(args, whole, data))
