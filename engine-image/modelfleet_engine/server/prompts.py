"""Makes the scheduler's request from checked parameters. It tokenises, so it has a thread of its own."""

from modelfleet_engine.errors import RequestError
from modelfleet_engine.loading import LoadedModel
from modelfleet_engine.scheduling.request import Request
from modelfleet_engine.server.parameters import Parameters

# Tokenising takes a hundred bytes or more a character, so text that can't fit is refused before that.
MAX_CHARACTERS_PER_TOKEN = 16


def build_request(parameters: Parameters, model: LoadedModel) -> Request:
    param = "messages" if parameters.messages else "prompt"
    token_ids = _prompt_ids(parameters, model, param)
    room = model.max_model_len - len(token_ids)
    if (parameters.max_tokens or 1) > room:
        raise _too_long(model, f"has {len(token_ids)} and asks for {parameters.max_tokens or 1} more", param)
    vocab_size = model.config.dimensions.vocab_size
    if not token_ids:
        raise RequestError("The prompt is empty.", param=param)
    if not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise RequestError(f"The prompt's token ids must be from 0 to {vocab_size - 1}.", param=param)
    eos_token_ids = model.config.eos_token_ids | model.tokenizer.eos_token_ids
    return Request(
        token_ids=token_ids,
        max_tokens=parameters.max_tokens or room,
        stop_token_ids=frozenset() if parameters.ignore_eos else eos_token_ids,
        sampling=parameters.sampling,
    )


def _prompt_ids(parameters: Parameters, model: LoadedModel, param: str) -> list[int]:
    if isinstance(parameters.prompt, list):
        return list(parameters.prompt)
    text = (
        model.tokenizer.render_chat(parameters.messages) if parameters.messages else parameters.prompt or ""
    )
    max_characters = model.max_model_len * MAX_CHARACTERS_PER_TOKEN
    if len(text) > max_characters:
        raise _too_long(model, f"has {len(text)} characters, where {max_characters} are allowed", param)
    return model.tokenizer.encode(text, add_special_tokens=not parameters.messages)


def _too_long(model: LoadedModel, problem: str, param: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {model.max_model_len} tokens, but the prompt {problem}. "
        "Shorten the prompt or lower max_tokens.",
        param=param,
        code="context_length_exceeded",
    )
