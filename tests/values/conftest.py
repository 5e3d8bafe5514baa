import pytest


@pytest.fixture
def reload(store):
    """Saves a value and loads it again."""
    return lambda value, **options: store.load(store.save(value, "run"), **options)
