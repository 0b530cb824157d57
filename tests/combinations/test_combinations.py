"""A quick share of the model test. `make torture` plays more seeds, for longer."""

import pytest

from tests.combinations.crowd import Crowd
from tests.combinations.play import Play
from tests.combinations.setups import Site


@pytest.mark.parametrize("pages", [False, True], ids=["in memory", "paged"])
@pytest.mark.parametrize("is_cluster", [False, True], ids=["one Redis", "cluster"])
def test_features_in_combination_behave_like_the_model(rig, tmp_path, is_cluster, pages):
    site = Site(rig, tmp_path, is_cluster=is_cluster, pages=pages)

    for seed in range(6):
        Play(site, 1000 + 100 * is_cluster + 10 * pages + seed).run(steps=80)
    Play(site, 6).run(steps=20)  # A metered sender's dead letter goes through an exchange.
    for seed in range(4):
        Crowd(site, 1000 + 100 * is_cluster + 10 * pages + seed).run(steps=400)

    site.await_no_pages()
