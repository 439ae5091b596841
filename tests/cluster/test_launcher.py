import os
import re
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from e2e.cluster import launcher
from e2e.cluster.binaries import BinaryCluster
from e2e.cluster.demo import demo, environment_script
from e2e.cluster.host import REPOSITORY, ClusterError, run
from e2e.cluster.images import content_tag, copy_inputs
from e2e.cluster.kind import KindCluster, kind_config


@pytest.fixture
def machine(monkeypatch):
    def pretend(*, docker, linux=True, root=False):
        monkeypatch.setattr(launcher, "docker_answers", lambda: docker)
        monkeypatch.setattr(launcher, "is_linux_x86_64", lambda: linux)
        monkeypatch.setattr(os, "geteuid", lambda: 0 if root else 1000)

    return pretend


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"docker": True, "linux": False}, KindCluster),
        ({"docker": True, "root": True}, KindCluster),
        ({"docker": False, "root": True}, BinaryCluster),
    ],
)
def test_docker_means_kind_and_root_without_it_means_binaries(machine, tmp_path, facts, expected):
    machine(**facts)

    assert type(launcher.choose(tmp_path)) is expected


@pytest.mark.parametrize(("linux", "advice"), [(True, "run this as root"), (False, "only on Linux")])
def test_with_no_way_to_a_cluster_the_demo_says_why_and_offers_the_engine(
    machine, monkeypatch, tmp_path, linux, advice
):
    machine(docker=False, linux=linux, root=not linux)
    monkeypatch.setattr(launcher, "STATE", tmp_path)

    with pytest.raises(ClusterError, match=f"(?s)Docker engine.*{advice}.*modelfleet-engine HuggingFaceTB/"):
        demo([])


def test_checkouts_and_purposes_have_clusters_of_different_names():
    folders = ["/a/.cluster/demo", "/a/.cluster/e2e", "/b/.cluster/demo", "/a/.cluster/demo"]

    assert len({KindCluster(Path(folder)).name for folder in folders}) == 3


def test_stale_state_never_ends_a_process_or_a_group_that_is_not_its_own(tmp_path):
    cluster = BinaryCluster(tmp_path / "demo")
    other_group = tmp_path / "modelfleet-demo-00000000"
    other_group.mkdir()
    cluster.directory.mkdir()
    (cluster.directory / "cgroups").write_text(f"{other_group}\n")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (cluster.directory / "pid").write_text(str(bystander.pid))

        assert not cluster.is_running()
        launcher.bring_down(cluster)

    assert bystander.returncode == 0
    assert other_group.exists()
    assert not cluster.directory.exists()


def test_kind_listens_on_loopback_only():
    (node,) = kind_config(40000, Path("/cache/hub"))["nodes"]

    assert [mapping["listenAddress"] for mapping in node["extraPortMappings"]] == ["127.0.0.1"]


def test_the_environment_file_survives_awkward_paths_and_keeps_the_users_key():
    script = environment_script(Path("/it's a $dir/config"), Path("/my tools"), "http://127.0.0.1:1/v1")
    show = 'printf "%s\\n" "$KUBECONFIG" "${PATH%%:*}" "$OPENAI_BASE_URL" "$OPENAI_API_KEY"'

    shown = run(["sh", "-c", script + show], env={"OPENAI_API_KEY": "mine"}).stdout.splitlines()

    assert shown == ["/it's a $dir/config", "/my tools", "http://127.0.0.1:1/v1", "mine"]


def test_the_image_tag_moves_with_the_source_and_not_with_build_products(tmp_path):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    copy_inputs(REPOSITORY, checkout)

    def tag_after_writing(name):
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).write_text("new")
        context = Path(tempfile.mkdtemp(dir=tmp_path))
        copy_inputs(checkout, context)
        return content_tag(context)

    before = tag_after_writing("README.md")

    assert tag_after_writing("operator/modelfleet/__pycache__/a.pyc") == before
    assert tag_after_writing("engine-image/kernels.so") == before
    assert tag_after_writing("operator/modelfleet/a.py") != before


def make_dry_run(*arguments):
    return run(["make", "--dry-run", "-C", REPOSITORY, "BUILDER=docker", *arguments], check=False)


def test_images_and_push_name_each_image_after_the_registry_and_the_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]

    commands = make_dry_run("push", "images", "REGISTRY=registry.example/team/").stdout

    for component in ("operator", "engine", "engine-cuda"):
        name = f"registry.example/team/modelfleet-{component}:{version}"
        assert re.search(
            rf"(?s)docker build --platform linux/amd64 [^\n]*{name} \..*docker push +{name}", commands
        )


def test_the_cuda_image_is_a_target_that_can_be_left_out():
    assert (
        "--target cuda --tag r.test/modelfleet-engine-cuda"
        in make_dry_run("images", "REGISTRY=r.test").stdout
    )
    assert "cuda" not in make_dry_run("images", "push", "REGISTRY=r.test", "CUDA=no").stdout


def test_images_without_a_registry_say_how_to_name_one():
    result = make_dry_run("images", "REGISTRY=")

    assert result.returncode
    assert "make images push REGISTRY=" in result.stderr
