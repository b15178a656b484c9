"""Classification and sample efficiency: Tables 1, 4, 8, 9 and 11 to 13, and Figure 8.

    python exp_iid.py --method exlg --dataset cifar10 --fraction 0.1

Trains on the first --fraction of each class for 100 epochs, in batches of 128 with a padded crop and a flip, by SGD
(ImLG: AdamW) under a cosine schedule. The last model is scored on the whole test set.
"""

from common import iid
from common.data import Reading, load
from common.errors import run_command
from common.recipes import flag_parser, resolve
from common.runs import Run, show

parse = flag_parser(__doc__, iid.Classification).parse_args

# Table 6 and section A.3. ImageNet100 and users' folders take TinyImageNet's rates.
# exp_ood.py, exp_texture.py and exp_pgd.py find this model by its settings: if you change them here, give --model RUN.
CIFAR = {"image_size": 32, "rates": {"baseline": 0.1, "exlg": 0.1, "imlg": 0.003}, "lambda_align": 15.0}
TINY = {"image_size": 64, "rates": {"baseline": 0.03, "exlg": 0.03, "imlg": 0.003}, "lambda_align": 100.0}
IMAGENET = TINY | {"image_size": 224, "augment": "none"}
RECIPES = {"digits": CIFAR, "cifar10": CIFAR, "cifar100": CIFAR, "imagenet100": IMAGENET}
SMALL = {"epochs": 4, "batch_size": 64}


def main(argv: list[str] | None = None) -> Run:
    flags = parse(argv)
    data = load(flags.dataset, flags.data, flags.skip_unreadable, Reading.of(flags))
    args = resolve(flags, RECIPES.get(data.name, TINY), SMALL, iid.Classification)
    return show(iid.trained(args, iid.selected(args, data)))


if __name__ == "__main__":
    run_command(main)
