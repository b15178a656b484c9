"""Out-of-distribution generalisation: the last three columns of Table 1.

    python exp_ood.py --method exlg --dataset tinyimagenet

Tests the model of exp_iid.py, which has the recipe, on the classes that a set shares with it, by WordNet id or name.
`accuracy` is the paper's protocol, top-1 over all logits. The standard one is `masked_accuracy`, over the shared
classes' logits. Of a set of --outliers, the classes that the model lacks are scored by how well a low maximum softmax
finds them. ImageNet-O is the reverse: its outliers are filed under the classes that they fool a model into.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import exp_iid
from common.data import Dataset, Images, load_test_folder
from common.data.leaks import unlearned
from common.data.splits import at_most, known_labels, shared_classes
from common.flags.parser import experiment_parser
from common.model import Classifier
from common.records import Metrics
from common.runs import Run, finish, load_tested, open_testing_run, show
from common.scoring import outputs_of, percent, restricted
from common.settings import Testing, flag
from common.system.errors import UserError, note, run_command
from common.train import feed_for


class Shift(Testing, exp_iid.Classification):
    """test sets: names, or class folders"""

    ood: list[str] = flag(nargs="+", default=[], help="default: imagenet-r imagenet-a; for digits, its domains")
    outliers: list[str] = flag(nargs="+", default=[], help="scored as outlier detection (default: imagenet-o)")


parse = experiment_parser(__doc__, Shift).parse_args


class TestSets(NamedTuple):
    images: dict[str, Images]  # under the model's labels
    outliers: list[str]  # the sets that are scored as outliers
    unknown: list[str]  # those of them that have no class of the model's, and so no labels
    complete: bool  # whether each has all its published images


def unknown_classes(other: Dataset, data: Dataset, source: str) -> Images:
    """The images of `other` whose classes `data` lacks."""
    is_known = known_labels(other, data) >= 0
    if is_known.all():
        raise UserError(f"--outliers {source} has only classes that the model knows: give it as --ood")
    if is_known.any():
        note(f"left out of --outliers {source}: {int(is_known.sum()):,} images of classes that the model knows")
    images = other.test.take(~is_known)
    return replace(images, labels=torch.zeros_like(images.labels))


def shifted_sets(args: Shift, data: Dataset) -> TestSets:
    ood = args.ood
    outliers = args.outliers
    if not ood and not outliers:
        if args.dataset == "digits":
            other_domains = {name: data.domains[name].test for name in list(data.domains)[1:]}
            return TestSets(other_domains, outliers=[], unknown=[], complete=True)
        if not data.wnids:
            raise UserError(f"{data.name} has no WordNet ids to share with ImageNet-R, -A and -O: give --ood FOLDER")
        ood = ["imagenet-r", "imagenet-a"]
        outliers = ["imagenet-o"]

    sets: dict[str, Images] = {}
    unknown = []
    complete = True
    for place, source in enumerate(ood + outliers):
        other = load_test_folder(source, args.data, args.skip_unreadable)
        name = source if other.name in sets else other.name  # two folders may have one name
        if place < len(ood) or other.name == "imagenet-o":
            sets[name] = shared_classes(other, data, source)
        else:
            sets[name] = unknown_classes(other, data, source)
            unknown.append(name)
        complete = complete and other.complete
    return TestSets(sets, outliers=list(sets)[len(ood) :], unknown=unknown, complete=complete)


def detection(inliers: Tensor, outliers: Tensor) -> dict[str, float]:
    """Outliers are the positive class, and their score is minus the maximum softmax of the logits given."""
    from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

    score = -torch.cat([inliers, outliers]).double().softmax(1).amax(1)
    is_outlier = torch.arange(len(score)) >= len(inliers)
    false_alarms, recall, _ = roc_curve(is_outlier, score, drop_intermediate=False)
    return {
        "aupr": 100 * float(average_precision_score(is_outlier, score)),
        "auroc": 100 * float(roc_auc_score(is_outlier, score)),
        "fpr95": 100 * float(false_alarms[recall >= 0.95][0]),
    }


def score(model: Classifier, test: Images, sets: TestSets) -> Metrics:
    clean_logits = outputs_of(model, feed_for(model, test))
    results = {}
    for name, images in sets.images.items():
        logits = outputs_of(model, feed_for(model, images))
        if name in sets.unknown:
            results[name] = {"images": len(images), **detection(clean_logits, logits)}
            continue
        shared = images.labels.unique()
        results[name] = {
            "classes": len(shared),
            "images": len(images),
            "accuracy": percent(logits.argmax(1) == images.labels),
            "masked_accuracy": percent(restricted(logits, shared).argmax(1) == images.labels),
        }
        if name in sets.outliers:
            inliers = clean_logits[torch.isin(test.labels, shared)]
            results[name] |= detection(inliers[:, shared], logits[:, shared])
    return {"accuracy": percent(clean_logits.argmax(1) == test.labels), "ood": results}


def main(argv: list[str] | None = None) -> Run:
    args, data = exp_iid.setup(parse(argv), Shift)
    sets = shifted_sets(args, data)
    tested = load_tested(args.model or exp_iid.model_folder(args, data), args, data)
    for name, images in sets.images.items():
        sets.images[name] = at_most(unlearned(images, tested.learned, name), args.limit)

    found = {
        "ood": {name: images.fingerprint for name, images in sets.images.items()},
        "outliers": sets.outliers,
        "full_dataset": sets.complete,
    }
    with open_testing_run(args, __file__, data, tested, found=found, unread=["seed"]) as run:
        if not run.is_finished:
            finish(run, score(tested.model.to(run.device), tested.test, sets))
    return show(run)


if __name__ == "__main__":
    run_command(main)
