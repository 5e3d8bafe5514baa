from mutants import MUTANTS, ROOT, SOURCE


def test_each_mutant_still_fits_the_source():
    for mutant in MUTANTS:
        text = (ROOT / SOURCE / mutant.file).read_text()
        assert mutant.applied_to(text) != text
