"""Out-of-distribution generalisation: the last three columns of Table 1.

    python exp_ood.py --method exlg --dataset tinyimagenet

Tests the model of exp_iid.py on the classes that each set shares with it, matched by WordNet id or else by name.
`accuracy` is the paper's protocol, top-1 over all logits. The standard one is `masked_accuracy`, over the shared
classes' logits, and for a set of outliers, how well a low maximum softmax finds them.
"""

import torch
from torch import Tensor

from common import iid
from common.data import Dataset, Images, load_test_folder
from common.data.splits import at_most, shared_classes
from common.errors import UserError, run_command
from common.evaluate import outputs_of, percent, restricted
from common.model import Classifier
from common.recipes import flag_parser
from common.records import Metrics
from common.runs import Run, show
from common.settings import flag
from common.train import feed_for


class Shift(iid.Test):
    """test sets: names, or class folders"""

    ood: list[str] = flag(nargs="+", default=[], help="default: imagenet-r imagenet-a; for digits, its domains")
    outliers: list[str] = flag(nargs="+", default=[], help="also scored as outlier detection (default: imagenet-o)")


parse = flag_parser(__doc__, Shift).parse_args


def shifted_sets(args: Shift, data: Dataset) -> tuple[dict[str, Images], list[str], bool]:
    """Each set's images under the model's labels, the names of the outlier sets, and whether all are whole."""
    ood, outliers = args.ood, args.outliers
    if not ood and not outliers:
        if args.dataset == "digits":
            return {name: domain.test for name, domain in list(data.domains.items())[1:]}, [], True
        if not data.wnids:
            raise UserError(f"{data.name} has no WordNet ids to share with ImageNet-R, -A and -O: give --ood FOLDER")
        ood, outliers = ["imagenet-r", "imagenet-a"], ["imagenet-o"]
    sets, complete = {}, True
    for source in ood + outliers:
        other = load_test_folder(source, args.data, args.skip_unreadable)
        sets[source if other.name in sets else other.name] = shared_classes(other, data, source)
        complete &= other.complete
    return sets, list(sets)[len(ood) :], complete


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


def main(argv: list[str] | None = None) -> Run:
    args, data = iid.setup(parse(argv), Shift)
    sets, outliers, complete = shifted_sets(args, data)
    sets = {name: at_most(images, args.limit) for name, images in sets.items()}

    def work(run: Run, model: Classifier) -> Metrics:
        clean = outputs_of(model, feed_for(model, data.test))
        results = {}
        for name, images in sets.items():
            logits, shared = outputs_of(model, feed_for(model, images)), images.labels.unique()
            results[name] = {
                "classes": len(shared),
                "images": len(images),
                "accuracy": percent(logits.argmax(1) == images.labels),
                "masked_accuracy": percent(restricted(logits, shared).argmax(1) == images.labels),
            }
            if name in outliers:
                results[name] |= detection(clean[torch.isin(data.test.labels, shared)][:, shared], logits[:, shared])
        return {"accuracy": percent(clean.argmax(1) == data.test.labels), "ood": results}

    settings = {"ood": {name: images.fingerprint for name, images in sets.items()}, "outliers": outliers}
    return show(iid.evaluated(args, data, "ood", settings | {"full_dataset": complete}, work))


if __name__ == "__main__":
    run_command(main)
