import pytest
from small_modules import DIFFUSION

from loadquant import _timing


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The machine test's record is made anew, and not in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def small_machine_test():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_timing, "SIDES", (256,))
        patch.setattr(_timing, "SECONDS_EACH", 0)
        yield


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Each small diffusion model, saved in BF16."""
    root = tmp_path_factory.mktemp("models")
    for name, model in DIFFUSION.items():
        model.build().bfloat16().save_pretrained(root / name)
    return {name: root / name for name in DIFFUSION}
