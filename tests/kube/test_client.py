import pytest

from modelfleet.kube.client import ApiError, connect
from modelfleet.kube.login import LoginError
from tests.kube.conftest import CONFIG_MAPS, config_map


async def test_a_list_comes_whole_through_its_pages(kube, namespace):
    for name in "abcde":
        await kube.create(CONFIG_MAPS, config_map(namespace, name, {"wanted": str(name != "c")}))

    pages = kube.pages(CONFIG_MAPS, namespace, {"labelSelector": "wanted=True"}, size=3)

    assert [[item["metadata"]["name"] for item in page["items"]] async for page in pages] == [
        ["a", "b", "d"],
        ["e"],
    ]


async def test_a_refusal_carries_the_servers_status_and_message(kube, namespace):
    with pytest.raises(ApiError, match="RFC 1123") as refusal:
        await kube.create(CONFIG_MAPS, config_map(namespace, "Not_a_name"))

    assert (refusal.value.status, refusal.value.is_refusal) == (422, True)


async def test_a_delete_spares_a_newer_object_of_the_same_name(kube, namespace):
    old = (await kube.apply(CONFIG_MAPS, config_map(namespace, "a")))["metadata"]
    await kube.delete(CONFIG_MAPS, old)
    await kube.delete(CONFIG_MAPS, old)
    assert await kube.get(CONFIG_MAPS, namespace, "a") is None
    new = await kube.apply(CONFIG_MAPS, config_map(namespace, "a"))

    with pytest.raises(ApiError, match="UID"):
        await kube.delete(CONFIG_MAPS, old)

    assert await kube.get(CONFIG_MAPS, namespace, "a") == new


@pytest.mark.parametrize(
    ("text", "advice"), [(None, "Set KUBECONFIG"), ("users: [{token: hunter2", "not valid YAML")]
)
async def test_a_failed_login_says_what_to_do_and_quotes_no_credential(tmp_path, text, advice):
    if text:
        (tmp_path / "kubeconfig").write_text(text)

    with pytest.raises(LoginError, match=advice) as failure:
        async with connect(tmp_path / "kubeconfig"):
            pass

    assert "hunter2" not in str(failure.value)
