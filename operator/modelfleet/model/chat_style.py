"""How a model writes tool calls and its reasoning, which decides the parsers that an engine is given."""

from modelfleet.model.facts import ChatStyle, ModelFacts

# A template has the first style whose marks it all contains.
_TOOL_MARKS = (
    ("harmony", ("<|channel|>",)),
    ("gemma4", ("<|tool_call>",)),
    ("minimax-m2", ("<minimax:tool_call>",)),
    ("minimax-m3", ("]<]minimax[>[",)),
    ("seed-oss", ("<seed:tool_call>",)),
    ("mimo", ("You are MiMo", "<function=")),
    ("qwen3-coder", ("<tool_call>", "<function=")),
    ("glm4.7", ("<tool_call>{function-name}<arg_key>",)),
    ("glm4.5", ("<tool_call>", "<arg_key>")),
    ("hermes", ("<tool_call>",)),
    ("mistral", ("[TOOL_CALLS]",)),
    ("kimi-k2", ("<|tool_calls_section_begin|>",)),
    ("deepseek-v4", ("DSML", "tool_calls>")),
    ("deepseek-v3.2", ("DSML", "function_calls>")),
    ("deepseek-v3", ("tool▁calls▁begin", "```json")),
    ("deepseek-v3.1", ("tool▁calls▁begin",)),
    ("olmo3", ("<function_calls>", "<functions>")),
    ("lfm2", ("<|tool_call_start|>",)),
    ("llama3", ("<|start_header_id|>ipython",)),
    ("llama4", ("<|header_start|>ipython",)),
)
_REASONING_MARKS = (
    ("harmony", ("<|channel|>",)),
    ("gemma4", ("<|channel>",)),
    ("minimax-m2", ("<minimax:tool_call>",)),
    ("minimax-m3", ("<mm:think>",)),
    ("seed-oss", ("<seed:think>",)),
    ("mistral", ("[THINK]",)),
    ("mimo", ("You are MiMo", "<function=", "<think>")),
    ("nemotron-3", ("truncate_history_thinking",)),
    ("kimi-k2", ("<|tool_calls_section_begin|>", "<think>")),
    ("deepseek-v4", ("DSML", "tool_calls>")),
    ("deepseek-v3.1", ("DSML", "function_calls>")),
    ("glm4.7", ("<tool_call>{function-name}<arg_key>", "<think>")),
    ("glm4.5", ("enable_thinking", "<think>", "<arg_key>")),
    ("qwen3.5", ("enable_thinking", "<think>", "<function=")),
    ("qwen3", ("enable_thinking", "<think>")),
)
# The reasoning of a template that opens it in the prompt, where that is not plain DeepSeek-R1's.
_OPENED_REASONING = {"deepseek-v3.1": "deepseek-v3.1", "olmo3": "olmo3"}
_TURN_MARKS = (
    (None, "<|im_sep|>"),  # Phi-4's is not quite ChatML.
    (None, "<|im_middle|>"),  # Nor is Kimi's.
    ("chatml", "<|im_start|>"),
    ("llama3", "<|start_header_id|>"),
    ("gemma", "<start_of_turn>"),
    ("mistral", "[INST]"),
)

# Engines build these models' prompts in code, and read no template.
_WITHOUT_TEMPLATES = (
    ("DeepseekV32", "deepseek-v3.2", "deepseek-v3.1"),
    ("DeepseekV41", "deepseek-v4.1", "deepseek-v4.1"),
    ("DeepseekV4", "deepseek-v4", "deepseek-v4"),
    ("KimiK3", "kimi-k3", "kimi-k3"),
)
# Where no template was read: a model type's prefix, a word of the name, and the tools and reasoning.
# The first row that matches decides.
_GUESSES = (
    ("", "r1-distill", None, "deepseek-r1"),
    ("qwen3_5", "", "qwen3-coder", "qwen3.5"),
    ("qwen3", "coder", "qwen3-coder", None),
    ("qwen3", "thinking", "hermes", "deepseek-r1"),
    ("qwen3", "deepseek-r1", "hermes", "deepseek-r1"),
    ("qwen3", "instruct", "hermes", None),
    ("qwen3", "base", "hermes", None),
    ("qwen3", "", "hermes", "qwen3"),
    ("qwen2", "qwq", "hermes", "deepseek-r1"),
    ("qwen2", "", "hermes", None),
    ("smollm3", "", "hermes", "qwen3"),
    ("gpt_oss", "", "harmony", "harmony"),
    ("gemma4", "", "gemma4", "gemma4"),
    ("glm4_moe_lite", "", "glm4.7", "glm4.7"),
    ("glm4_moe", "4.7", "glm4.7", "glm4.7"),
    ("glm4_moe", "", "glm4.5", "glm4.5"),
    ("glm4v_moe", "", "glm4.5", "glm4.5"),
    ("glm_moe_dsa", "", "glm4.7", "glm4.7"),
    ("kimi_k2", "instruct", "kimi-k2", None),
    ("kimi_k2", "base", "kimi-k2", None),
    ("kimi_k2", "", "kimi-k2", "kimi-k2"),
    ("kimi_linear", "", "kimi-k2", None),
    ("deepseek_v3", "mistral", "mistral", None),
    ("deepseek_v3", "r1", "deepseek-v3", "deepseek-r1"),
    ("deepseek_v3", "v3.1", "deepseek-v3.1", "deepseek-v3.1"),
    ("deepseek_v3", "", "deepseek-v3", None),
    ("minimax_m2", "", "minimax-m2", "minimax-m2"),
    ("minimax_m3", "", "minimax-m3", "minimax-m3"),
    ("mimo_v2", "", "mimo", "mimo"),
    ("nemotron_h", "nemotron-3", "qwen3-coder", "nemotron-3"),
    ("seed_oss", "", "seed-oss", "seed-oss"),
    ("olmo3", "think", "olmo3", "olmo3"),
    ("olmo3", "", "olmo3", None),
    ("lfm2", "", "lfm2", None),
    ("llama4", "", "llama4", None),
    ("mistral", "magistral", "mistral", "mistral"),
    ("ministral", "reasoning", "mistral", "mistral"),
    ("mistral", "", "mistral", None),
    ("ministral", "", "mistral", None),
    ("mixtral", "", "mistral", None),
)
_LLAMA3_VOCABULARY = 128256
_LLAMA31_CONTEXT = 131072
_MISTRAL_TOOLS_VOCABULARY = 32768


def style_of_template(template: str) -> ChatStyle:
    tools, reasoning = (
        next((name for name, marks in table if all(mark in template for mark in marks)), None)
        for table in (_TOOL_MARKS, _REASONING_MARKS)
    )
    if not reasoning and "<think>" in template.rpartition("add_generation_prompt")[2]:
        reasoning = _OPENED_REASONING.get(tools or "", "deepseek-r1")
    turns = next((name for name, mark in _TURN_MARKS if mark in template), None)
    return ChatStyle(tools=tools, reasoning=reasoning, turns=turns)


def chat_style(model: ModelFacts, name: str) -> ChatStyle:
    """Return the style of the model's chat template.

    If no template was read, guess it from the model's family and name.
    """
    if model.task != "generate":
        return ChatStyle()
    for architecture, tools, reasoning in _WITHOUT_TEMPLATES:
        if model.architecture.startswith(architecture):
            return ChatStyle(tools=tools, reasoning=reasoning)
    # The first part of a name is its owner, bucket or claim, and says nothing of the model.
    return model.chat or _guessed(model, name.lower().rpartition("://")[2].split("/", 1)[-1])


def _guessed(model: ModelFacts, name: str) -> ChatStyle:
    kind = model.model_type
    if kind == "nemotron_h" and model.experts:
        name = "nemotron-3"  # The earlier Nemotron-H models are dense.
    tools, reasoning = next(
        (
            (tools, thinks)
            for prefix, word, tools, thinks in _GUESSES
            if kind.startswith(prefix) and word in name
        ),
        (None, None),
    )
    is_llama31 = (model.vocab_size, model.context_tokens) == (_LLAMA3_VOCABULARY, _LLAMA31_CONTEXT)
    if kind == "llama" and is_llama31 and not reasoning:
        tools = "llama3"
    elif tools == "mistral" and model.vocab_size < _MISTRAL_TOOLS_VOCABULARY:
        tools = None
    return ChatStyle(tools=tools, reasoning=reasoning or ("deepseek-r1" if "thinking" in name else None))
