import re

from mutants import ROOT, RULES


def test_each_fail_point_of_the_engine_is_tried():
    sources = (path.read_text() for path in ROOT.glob("crates/tensorkeep/src/**/*.rs"))
    points = [point for source in sources for point in re.findall(r'is_off\(\s*"(.+?)"', source)]
    assert sorted(points) == sorted(rule for rules in RULES.values() for rule in rules)
