import os

from tests.stacks import LocalCaller
from workers.cache import Cache


def test_trim_drops_deleted_and_old_entries_but_none_in_use(stack):
    api, cache = LocalCaller(stack), Cache(stack)
    stack.settings.cache_bytes = 250
    ids = [api.upload("dataset", f"{number}\n".encode())["id"] for number in range(5)]
    in_use, _old, *recent, deleted = ids
    api.delete(f"/v1/datasets/{deleted}")
    with cache.entry(in_use) as held:
        for age, upload_id in enumerate(ids):
            with cache.entry(upload_id) as folder:
                (folder / "file").write_bytes(bytes(100))
                os.utime(folder, (age, age))
        cache.trim()
    assert sorted(folder.name for folder in held.parent.iterdir()) == [in_use, *recent]
