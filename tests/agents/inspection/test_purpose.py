import json

import gguf
import pytest

from modelfleet.agents.inspection.model import read_model
from tests.agents.inspection.checkpoints import checkpoint, gguf_file, write


def facts_of(folder, changes=None, **files):
    extra = {name.replace("_json", ".json"): json.dumps(content).encode() for name, content in files.items()}
    return read_model(write(folder, checkpoint(**changes or {}) | extra))


def test_a_decoder_with_a_pooling_module_embeds_up_to_its_tuned_length(tmp_path):
    modules = [{"type": "sentence_transformers.models.Pooling"}]
    facts = facts_of(tmp_path, modules_json=modules, sentence_bert_config_json={"max_seq_length": 256})
    assert (facts.task, facts.context_tokens, facts.chat) == ("embed", 256, None)


def test_a_classifier_with_one_label_reranks(tmp_path):
    changes = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
    assert facts_of(tmp_path, changes).task == "rerank"


@pytest.mark.parametrize(
    "template", ["<|im_start|><tool_call>", [{"template": "<|im_start|>"}, {"template": "<tool_call>"}]]
)
def test_the_chat_template_is_read(tmp_path, template):
    facts = facts_of(tmp_path, tokenizer_config_json={"chat_template": template})
    assert (facts.task, facts.chat.tools, facts.chat.turns) == ("generate", "hermes", "chatml")


def test_naming_one_shard_of_a_gguf_model_counts_them_all(tmp_path):
    content = gguf_file(tmp_path, gguf.GGMLQuantizationType.Q8_0)
    write(tmp_path, dict.fromkeys(["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "other.gguf"], content))
    facts = read_model(str(tmp_path / "m-00002-of-00002.gguf"))
    assert (facts.gguf_file, facts.download_bytes) == ("m-00001-of-00002.gguf", 2 * len(content))
