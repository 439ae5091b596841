"""Models in a real OCI registry."""

import base64
import gzip
import json
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import pytest
import zstandard

from e2e.stores import MANIFEST_TYPE, PASSWORD, TAR_TYPE, USER, aws_variables, pull_secret, registry, tar_of
from modelfleet.agents.sources.registry import _ecr_login, _pull_secret_entry
from tests.agents.inspection.checkpoints import PARAMETERS, gguf_file
from tests.agents.sources.steps import WEIGHTS, Planned, Relay, failure_of, model_files, serving

pytestmark = pytest.mark.slow

FILES = model_files()
PACKERS = {"": bytes, "+gzip": partial(gzip.compress, compresslevel=1), "+zstd": zstandard.compress}
AUTH = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def layer(files, compression="+gzip", folder="models/"):
    packed = tar_of({folder + name: content for name, content in files.items()})
    return TAR_TYPE + compression, PACKERS[compression](packed), {}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with registry(tmp_path_factory.mktemp("registry")) as running:
        running.push_files("team/files:v1", FILES | {"README.md": b"#"})
        yield running


@pytest.fixture
def relay(store, monkeypatch):
    with serving(Relay(store.address)) as relay:
        monkeypatch.setenv("MODELFLEET_PULL_SECRET_00", pull_secret(relay.address))
        relay.oci = f"oci://{relay.address}/team"
        yield relay


LAYOUTS = {
    "oras": [(TAR_TYPE, data, {"org.opencontainers.image.title": name}) for name, data in FILES.items()],
    "modelpack raw": [
        ("application/vnd.cncf.model.weight.v1.raw", data, {"org.cncf.model.filepath": name})
        for name, data in FILES.items()
    ],
    "modelpack zstd": [
        ("application/vnd.cncf.model.weight.v1.tar+zstd", layer({name: data}, "+zstd", "")[1], notes)
        for name, data in FILES.items()
        for notes in [{"org.cncf.model.filepath": name}]
    ],
    "plain image": [layer({"bin/sh": b"ELF", "etc/config.json": b"{}"}, folder=""), layer(FILES, "")],
    "a gzip layer a file": [layer({name: data}) for name, data in FILES.items()],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_sized_and_downloaded(store, relay, tmp_path, layout):
    digest = store.push("team/layout:v1", LAYOUTS[layout])
    planned = Planned(f"{relay.oci}/layout:v1", tmp_path)
    assert (planned.facts.commit, planned.facts.weights_bytes.total) == (digest, 2 * PARAMETERS)
    assert (planned.download(), planned.held()) == (None, FILES)


@pytest.mark.parametrize("layout", ["oras", "plain image"])
def test_sizing_reads_only_headers(store, relay, tmp_path, layout):
    store.push("team/layout:v1", LAYOUTS[layout])
    assert Planned(f"{relay.oci}/layout:v1", tmp_path).facts.weights_measured
    assert relay.sent_bytes < PARAMETERS / 2


def test_a_compressed_layer_of_one_file_is_not_read_to_its_end(store, relay, tmp_path):
    padded = layer({WEIGHTS: FILES[WEIGHTS] + bytes(range(256)) * (1 << 16)}, "")[1]
    store.push("team/long:v1", [layer(FILES), (f"{TAR_TYPE}+gzip", gzip.compress(padded, 0), {})])
    assert Planned(f"{relay.oci}/long:v1", tmp_path).facts.weights_measured
    assert relay.sent_bytes < len(padded)


@pytest.mark.parametrize("compression", ["+gzip", "+zstd"])
def test_later_layers_replace_and_delete_files_and_links_are_followed(store, relay, tmp_path, compression):
    first = layer(model_files(1) | {"old.json": b"{}", "../../escape.json": b"{}"}, compression)
    blobs = layer({"weights": FILES[WEIGHTS]}, compression, "blobs/")
    last = FILES | {WEIGHTS: "../blobs/weights", ".wh.old.json": b"", "vocab.json": "tokenizer.json"}
    store.push("team/layers:v1", [first, blobs, layer(last | {"outside.json": "/etc/passwd"}, compression)])
    planned = Planned(f"{relay.oci}/layers:v1", tmp_path)
    assert (planned.download(), planned.held()) == (None, FILES | {"vocab.json": FILES["tokenizer.json"]})
    assert [path.name for path in tmp_path.iterdir()] == ["download"]


def test_the_user_chooses_between_several_models(store, relay, tmp_path):
    store.push("team/two:v1", [layer(model_files(1), folder="base/"), layer(FILES, folder="tuned/")])
    assert "several folders: base, tuned" in failure_of(f"{relay.oci}/two:v1")
    planned = Planned(f"{relay.oci}/two:v1//tuned", tmp_path)
    assert (planned.download(), planned.held()) == (None, FILES)


def test_an_unnamed_gguf_layer_is_served(store, relay, tmp_path):
    content = gguf_file(tmp_path, gguf.GGMLQuantizationType.Q8_0)
    store.push("team/gguf:v1", [("application/vnd.ollama.image.model", content, {})])
    planned = Planned(f"{relay.oci}/gguf:v1", tmp_path, "llamacpp")
    assert (planned.download(), planned.held()) == (None, {"model.gguf": content})


def test_a_moved_tag_changes_nothing_that_was_planned(store, relay, tmp_path):
    digest = store.push_files("team/moving:inner", FILES)
    image = {"mediaType": MANIFEST_TYPE, "digest": digest, "size": 1, "platform": {"os": "linux"}}
    index = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": [image]}
    store.push_manifest("team/moving:latest", index)
    planned = Planned(f"{relay.oci}/moving", tmp_path)
    store.push_files("team/moving:latest", model_files(1))
    assert (planned.download(), planned.held()) == (None, FILES)


@pytest.mark.parametrize("layout", ["oras", "a gzip layer a file"])
def test_cut_connections_are_resumed(store, relay, tmp_path, layout):
    store.push("team/layout:v1", LAYOUTS[layout])
    planned = Planned(f"{relay.oci}/layout:v1", tmp_path)
    relay.cut_after_bytes = 600_000
    assert (planned.download(), planned.held()) == (None, FILES)


@pytest.mark.parametrize("is_image", [False, True])
def test_a_damaged_or_missing_blob_is_never_served(store, relay, tmp_path, is_image):
    files = model_files(2 + is_image)
    if is_image:
        store.push("team/damaged:v1", [packed := layer(files, "")])
    else:
        store.push_files("team/damaged:v1", files)
    planned, blob = Planned(f"{relay.oci}/damaged:v1", tmp_path), packed[1] if is_image else files[WEIGHTS]
    store.stored(blob).write_bytes(blob[:500_000] + b"rot" + blob[500_003:])
    assert "does not match" in planned.download()
    assert WEIGHTS not in planned.held()
    store.stored(blob).unlink()
    assert planned.download().startswith("ModelNotFound: ")


def test_a_wrong_login_and_a_wrong_tag_each_have_their_cause(relay, monkeypatch):
    assert failure_of(f"{relay.oci}/files:v2").startswith(f"ModelNotFound: {relay.oci}/files has no tag v2.")
    for secret, advice in (
        (pull_secret(relay.address, "mistaken"), "Check the login"),
        (pull_secret("registry.test"), "set sourceSecretRef"),
        ("mistaken", "not a Docker config"),
    ):
        monkeypatch.setenv("MODELFLEET_PULL_SECRET_00", secret)
        failure = failure_of(f"{relay.oci}/files:v1")
        assert (failure.partition(":")[0], advice in failure) == ("ModelAccessDenied", True), failure
        assert "mistaken" not in failure


def test_offline_the_docker_login_is_used(relay, tmp_path, monkeypatch):
    monkeypatch.delenv("MODELFLEET_PULL_SECRET_00")
    (tmp_path / "home/.docker").mkdir(parents=True)
    (tmp_path / "home/.docker/config.json").write_text(json.dumps({"auths": {relay.address: {"auth": AUTH}}}))
    assert Planned(f"{relay.oci}/files:v1", tmp_path).facts.weights_measured


class Granter(BaseHTTPRequestHandler):
    """A stand-in for a registry's token service, and for ECR's."""

    def do_GET(self):
        self.server.logins.append(self.headers.get("Authorization"))
        body = json.dumps({"token": "granted", "authorizationData": [{"authorizationToken": AUTH}]}).encode()
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def granter():
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Granter)) as server:
        server.logins, server.address = [], f"127.0.0.1:{server.server_port}"
        yield server


def test_a_token_is_fetched_with_the_login_or_without_one(granter, tmp_path, monkeypatch):
    with registry(tmp_path, {"silly": {"realm": f"http://{granter.address}/", "service": "test"}}) as store:
        store.push_files("files:v1", FILES)
        Planned(f"oci://{store.address}/files:v1", tmp_path)
        monkeypatch.setenv("MODELFLEET_PULL_SECRET_00", pull_secret(f"http://{store.address}"))
        Planned(f"oci://{store.address}/files:v1", tmp_path)
    assert granter.logins == [None, f"Basic {AUTH}"]


def test_an_aws_identity_is_exchanged_for_a_login_to_ecr(granter, monkeypatch):
    for name, value in aws_variables(granter.address).items():
        monkeypatch.setenv(name, value)
    assert _ecr_login("123456789012.dkr.ecr.eu-west-1.amazonaws.com") == (USER, PASSWORD)
    assert "/eu-west-1/ecr/" in granter.logins[0]
    assert _ecr_login("registry.test") is None


@pytest.mark.parametrize(
    ("address", "host", "is_used"),
    [
        ("https://index.docker.io/v1/", "registry-1.docker.io", True),
        ("r.test/team", "r.test", True),
        ("r.test/tea", "r.test", False),
        ("r.test", "r.test.example", False),
    ],
)
def test_a_login_goes_only_to_its_own_registry(monkeypatch, address, host, is_used):
    monkeypatch.setenv("MODELFLEET_PULL_SECRET_01", json.dumps({"auths": {address: {"auth": AUTH}}}))
    assert _pull_secret_entry(host, "team/chat")[1] == ((USER, PASSWORD) if is_used else None)
