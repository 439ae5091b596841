"""How a model writes tool calls and its reasoning, which decides the parsers that an engine is given."""

from modelfleet.model.facts import ChatStyle, ModelFacts

# A template has the first style whose marks it all contains.
_TOOL_MARKS = (
    ("harmony", ("<|channel|>",)),
    ("qwen3-coder", ("<tool_call>", "<function=")),
    ("glm4.7", ("<tool_call>{function-name}<arg_key>",)),
    ("glm4.5", ("<tool_call>", "<arg_key>")),
    ("hermes", ("<tool_call>",)),
    ("mistral", ("[TOOL_CALLS]",)),
    ("kimi-k2", ("<|tool_calls_section_begin|>",)),
    ("deepseek-v3", ("tool▁calls▁begin", "```json")),
    ("deepseek-v3.1", ("tool▁calls▁begin",)),
    ("llama3", ("<|start_header_id|>ipython",)),
    ("llama4", ("<|header_start|>ipython",)),
)
_TURN_MARKS = (
    (None, "<|im_sep|>"),  # Phi-4's is not quite ChatML.
    (None, "<|im_middle|>"),  # Nor is Kimi's.
    ("chatml", "<|im_start|>"),
    ("llama3", "<|start_header_id|>"),
    ("gemma", "<start_of_turn>"),
    ("mistral", "[INST]"),
)
_TOOLS_BY_TYPE = {
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"], "hermes"),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], "qwen3-coder"),
    **dict.fromkeys(["mistral", "ministral", "ministral3"], "mistral"),
    "gpt_oss": "harmony",
    "glm4_moe": "glm4.5",
    "kimi_k2": "kimi-k2",
    "deepseek_v3": "deepseek-v3",
    "llama4_text": "llama4",
}
_LLAMA3_VOCABULARY = 128256
_LLAMA31_CONTEXT = 131072
_MISTRAL_TOOLS_VOCABULARY = 32768


def style_of_template(template: str) -> ChatStyle:
    tools = next((name for name, marks in _TOOL_MARKS if all(mark in template for mark in marks)), None)
    reasoning = None
    if tools == "harmony":
        reasoning = "harmony"
    elif "enable_thinking" in template and "<think>" in template:
        reasoning = "glm4.5" if tools in ("glm4.5", "glm4.7") else "qwen3"
    elif "<think>" in template.rpartition("add_generation_prompt")[2]:
        reasoning = "deepseek-v3.1" if tools == "deepseek-v3.1" else "deepseek-r1"
    turns = next((name for name, mark in _TURN_MARKS if mark in template), None)
    return ChatStyle(tools=tools, reasoning=reasoning, turns=turns)


def chat_style(model: ModelFacts, name: str) -> ChatStyle:
    """Return the style of the model's chat template.

    If only a config was read, guess it from the model's family and name.
    """
    if model.task != "generate" or model.chat:
        return model.chat or ChatStyle()
    kind, name = model.model_type, name.lower()
    tools = _TOOLS_BY_TYPE.get(kind)
    if kind == "llama" and (model.vocab_size, model.context_tokens) == (_LLAMA3_VOCABULARY, _LLAMA31_CONTEXT):
        tools = "llama3"
    elif tools == "mistral" and model.vocab_size < _MISTRAL_TOOLS_VOCABULARY:
        tools = None
    elif kind.startswith("qwen3") and "coder" in name:
        tools = "qwen3-coder"
    if any(mark in name for mark in ("deepseek-r1", "qwq", "thinking")):
        return ChatStyle(tools=None if "distill" in name else tools, reasoning="deepseek-r1")
    if kind.startswith("qwen3") and not any(mark in name for mark in ("instruct", "coder", "base")):
        return ChatStyle(tools=tools, reasoning="qwen3")
    return ChatStyle(tools=tools, reasoning=tools if tools in ("harmony", "glm4.5") else None)
