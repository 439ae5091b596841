"""Models in a real MinIO."""

import itertools
import json
import os

import gguf
import pytest
from typer.testing import CliRunner

from e2e.stores import aws_variables, minio, s3_client
from modelfleet.agents.sources.opening import open_source
from modelfleet.api.source import parse_source
from modelfleet.cli.main import app
from tests.agents.inspection.checkpoints import PARAMETERS, gguf_file
from tests.agents.sources.steps import WEIGHTS, Planned, Relay, failure_of, model_files, serving

FILES = model_files()
_numbers = itertools.count()


class Bucket:
    def __init__(self, client, relay):
        self.client, self.relay, self.name = client, relay, f"models-{next(_numbers)}"
        self.model = f"s3://{self.name}/chat"
        client.create_bucket(Bucket=self.name)

    def put(self, files, **options):
        for file, content in files.items():
            self.client.put_object(Bucket=self.name, Key=f"chat/{file}", Body=content, **options)

    def put_in_parts(self, file, parts, **options):
        where = {"Bucket": self.name, "Key": f"chat/{file}"}
        where["UploadId"] = self.client.create_multipart_upload(**where, **options)["UploadId"]
        done = []
        for number, part in enumerate(parts, 1):
            reply = self.client.upload_part(**where, **options, PartNumber=number, Body=part)
            done.append(
                {"PartNumber": number} | {k: reply[k] for k in ("ETag", "ChecksumCRC32") if k in reply}
            )
        self.client.complete_multipart_upload(**where, MultipartUpload={"Parts": done})

    def delete(self, file):
        self.client.delete_object(Bucket=self.name, Key=f"chat/{file}")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as address:
        yield address, s3_client(address)


@pytest.fixture
def bucket(store, monkeypatch):
    with serving(Relay(store[0])) as relay:
        for name, value in aws_variables(relay.address).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("modelfleet.agents.sources.bucket._TRIES", 1)
        bucket = Bucket(store[1], relay)
        bucket.put(FILES)
        yield bucket


def test_a_model_is_sized_by_its_headers_and_then_downloaded(bucket, tmp_path):
    bucket.put({"README.md": b"#", "checkpoint-1/model.safetensors": b"old"})
    bucket.client.put_object(Bucket=bucket.name, Key="chat-2/other.json", Body=b"{}")
    planned = Planned(bucket.model, tmp_path)
    assert (planned.facts.weights_measured, planned.facts.weights_bytes.total) == (True, 2 * PARAMETERS)
    assert bucket.relay.sent_bytes < PARAMETERS / 4
    assert (planned.download(), planned.held()) == (None, FILES)
    assert "3 MiB of 3 MiB" in planned.log


@pytest.mark.slow
def test_plan_reads_a_bucket(bucket, tmp_path):
    service = {
        "apiVersion": "modelfleet.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": "chat"},
    }
    (tmp_path / "s.json").write_text(
        json.dumps(service | {"spec": {"model": bucket.model, "runtime": "vllm"}})
    )
    result = CliRunner().invoke(app, ["plan", str(tmp_path / "s.json"), "-o", "json"])
    assert json.loads(result.stdout)["kvBytesPerToken"] == 2 * 2 * 128 * 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["/m-Q8_0.gguf", ":Q8_0"])
def test_one_gguf_file_is_chosen(bucket, tmp_path, ending):
    content = gguf_file(tmp_path, gguf.GGMLQuantizationType.Q8_0)
    bucket.put({"m-Q8_0.gguf": content, "m-Q4_K_M.gguf": b"GGUF"})
    planned = Planned(bucket.model + ending, tmp_path, "llamacpp")
    assert (planned.download(), planned.held()) == (None, {"m-Q8_0.gguf": content})


@pytest.mark.slow
def test_later_uploads_that_change_no_planned_file_are_harmless(bucket, tmp_path):
    planned = Planned(bucket.model, tmp_path)
    bucket.put({"config.json": FILES["config.json"]})
    bucket.put({"README.md": b"new", "scores.json": b"{}"})
    assert (planned.download(), planned.held()) == (None, FILES)


def test_a_changed_object_is_refused(bucket, tmp_path):
    planned, opened = Planned(bucket.model, tmp_path), open_source(parse_source(bucket.model))
    bucket.put({WEIGHTS: model_files(1)[WEIGHTS]})
    assert planned.download().startswith(f"ModelChanged: {bucket.model} (last in {WEIGHTS})")
    assert planned.held() == {}
    with pytest.raises(Exception, match="has changed"):  # As in the middle of a download.
        next(opened.stream(WEIGHTS, 1000))


def test_a_missing_object_is_told_from_a_changed_one(bucket, tmp_path):
    planned = Planned(bucket.model, tmp_path)
    bucket.delete(WEIGHTS)
    assert planned.download().startswith("ModelNotFound: ")
    assert failure_of(f"{bucket.model}s").startswith("ModelNotFound: ")
    assert "has no bucket absent" in failure_of("s3://absent/chat")


@pytest.mark.slow
def test_a_versioned_bucket_keeps_serving_what_was_planned(bucket, tmp_path):
    bucket.client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    bucket.put(second := model_files(1) | {"draft.json": b"{}"})
    bucket.delete("draft.json")
    planned = Planned(bucket.model, tmp_path)
    bucket.put(model_files(2))
    bucket.delete("config.json")
    del second["draft.json"]
    assert (planned.download(), planned.held()) == (None, second)


def test_a_wrong_key_says_so_and_is_not_quoted(bucket, tmp_path, monkeypatch):
    planned = Planned(bucket.model, tmp_path)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")
    for failure in (planned.download(), failure_of(bucket.model)):
        assert failure.startswith("ModelAccessDenied: The store refused the key")
        assert "mistaken" not in failure
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "are incomplete" in failure_of(bucket.model)


@pytest.mark.slow
def test_without_keys_only_a_public_bucket_is_read(bucket, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "Set sourceSecretRef" in failure_of(bucket.model)
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = [f"arn:aws:s3:::{bucket.name}", f"arn:aws:s3:::{bucket.name}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
    planned = Planned(bucket.model, tmp_path)
    assert (planned.download(), planned.held()) == (None, FILES)


def test_cut_connections_are_resumed(bucket, tmp_path, monkeypatch):
    planned = Planned(bucket.model, tmp_path)
    monkeypatch.setattr("modelfleet.agents.sources.bucket._CHUNK_BYTES", 1 << 16)
    bucket.relay.sent_bytes, bucket.relay.cut_after_bytes = 0, 500_000
    assert (planned.download(), planned.held()) == (None, FILES)
    assert bucket.relay.sent_bytes < 1.3 * sum(map(len, FILES.values()))


@pytest.mark.slow
def test_the_next_pod_resumes_a_part(bucket, tmp_path):
    planned = Planned(bucket.model, tmp_path)
    planned.folder.mkdir()
    (planned.folder / f".{WEIGHTS}.part-0").write_bytes(FILES[WEIGHTS][:1_000_000])
    bucket.relay.sent_bytes = 0
    assert (planned.download(), planned.held()) == (None, FILES)
    assert bucket.relay.sent_bytes < sum(map(len, FILES.values())) - 900_000


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"ChecksumAlgorithm": "CRC32"}], ids=["md5", "crc32"])
@pytest.mark.parametrize("part_sizes", [[1000], [5 << 20, 5 << 20, 1000]], ids=["whole", "parts"])
def test_bytes_that_are_spoiled_on_the_way_are_never_served(bucket, tmp_path, options, part_sizes):
    parts = [os.urandom(size - 64) + b"original" * 8 for size in part_sizes]
    if len(parts) > 1:
        bucket.put_in_parts("tokenizer.model", parts, **options)
    else:
        bucket.put({"tokenizer.model": parts[0]}, **options)
    planned = Planned(bucket.model, tmp_path)
    bucket.relay.spoiled = b"original", b"replaced"
    assert "tokenizer.model does not match" in planned.download()
    assert "tokenizer.model" not in planned.held()
    bucket.relay.spoiled = None
    assert (planned.download(), planned.held()["tokenizer.model"]) == (None, b"".join(parts))


@pytest.mark.slow
def test_an_upload_in_uneven_parts_is_not_taken_for_corrupt(bucket, tmp_path):
    parts = [bytes(5 << 20), bytes(6 << 20), b"end"]
    bucket.put_in_parts("tokenizer.model", parts)
    planned = Planned(bucket.model, tmp_path)
    assert (planned.download(), planned.held()["tokenizer.model"]) == (None, b"".join(parts))


@pytest.mark.slow
def test_a_store_that_is_down_is_named(bucket):
    bucket.relay.shutdown()
    bucket.relay.server_close()
    assert failure_of(bucket.model).startswith(
        f"SourceUnreachable: {bucket.model} can't be read from 127.0.0.1"
    )


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 12])
def test_files_of_many_ranges_arrive_in_order(bucket, tmp_path, monkeypatch, count):
    monkeypatch.setattr("modelfleet.agents.sources.bucket._RANGE_BYTES", 100_000)
    monkeypatch.setattr("modelfleet.agents.sources.bucket._DIRECT_RANGE_BYTES", 300_000)
    bucket.put(more := {f"{index}.txt": os.urandom(1_000_001) for index in range(count)} | {"empty.txt": b""})
    planned = Planned(bucket.model, tmp_path)
    assert (planned.download(), planned.held()) == (None, FILES | more)
    assert "Trying again" not in planned.log
