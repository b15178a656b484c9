"""The interval, the rule that reads it, and the pages that show both."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from common.claims.reporting import plans_of
from common.claims.spec import built_in
from common.claims.verdict import verdict_of
from common.report.groups import read_groups
from common.report.stats import Difference, paired
from scripts import pages


@pytest.mark.parametrize(
    ("low", "high", "published", "verdict"),
    [
        (-3, -1, 10, "harm"),
        (5.1, 7, 10, "supported"),
        (4.9, 7, 10, "smaller"),
        (4.9, 11, 10, "gain"),
        (-1, 9, 10, "not found"),
        (-1, 11, 10, "inconclusive"),
        (0, 0, 10, "not found"),
        (1, 2, None, "gain"),
        (-1, 1, None, "inconclusive"),
        (-0.2, 1, -0.6, "inconclusive"),
    ],
)
def test_the_first_row_that_fits_is_the_verdict(low, high, published, verdict):
    assert verdict_of(Difference((low + high) / 2, low, high, seeds=3), published) == verdict
    assert verdict_of(Difference((low + high) / 2, low, high, seeds=2), published) == "inconclusive"
    assert verdict_of(None, published) == "untested"


def test_the_interval_is_scipys_and_pairs_by_seed():
    found = paired({3: 71.0, 0: 60.0, 1: 66.0, 7: 0.0}, {0: 59.0, 1: 63.0, 2: 99.0, 3: 69.5})
    expected = ttest_rel([60, 66, 71], [59, 63, 69.5]).confidence_interval()
    assert (found.low, found.high, found.seeds) == pytest.approx((*expected, 3))


@pytest.mark.parametrize(("seeds", "effect"), [(3, 0), (5, 2), (10, -1)])
def test_the_interval_covers_a_known_effect_95_times_in_100(seeds, effect):
    """Each seed moves both arms alike, by more than the effect."""
    draw = np.random.default_rng(seeds)
    covered = []
    for _ in range(2000):
        method, baseline = draw.normal(0, 3, seeds) + draw.normal([[effect], [0]], 1, (2, seeds))
        found = paired(dict(enumerate(method.tolist())), dict(enumerate(baseline.tolist())))
        covered.append(found.low <= effect <= found.high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(("claims", "methods"), [(["imlg-lm"], {"imlg", "exlg"}), (["exlg-lm", "imlg-lm"], {"imlg"})])
def test_a_method_that_a_claim_does_not_name_is_shown_only_if_no_earlier_claim_has_its_runs(claims, methods):
    plans = plans_of({name: built_in()[name] for name in claims}, read_groups(pages.ROOT / "results" / "iid"))
    assert {arm.name for arm in plans[-1].claim.arms if arm.role == "method"} == methods


def test_the_pages_are_what_the_records_give():
    for path, text in pages.result_pages(*pages.all_plans()).items():
        assert path.read_text(encoding="utf-8") == text, "run python -m scripts.pages"
