"""From flags to a model that is ready to serve. Whatever can be refused cheaply comes first."""

import logging
from dataclasses import dataclass

from modelfleet_engine.backends.choice import choose_backend
from modelfleet_engine.backends.protocol import Backend
from modelfleet_engine.errors import StartupError
from modelfleet_engine.footprint import PAGE_TOKENS
from modelfleet_engine.model.checkpoint import Checkpoint
from modelfleet_engine.model.config import ModelConfig, parse_config
from modelfleet_engine.model.decoder import locate_weights
from modelfleet_engine.model.source import ModelSource
from modelfleet_engine.model.tokenizer import Tokenizer
from modelfleet_engine.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    backend: Backend
    max_model_len: int


def load_model(settings: Settings) -> LoadedModel:
    load_backend = choose_backend(settings)
    source = ModelSource(settings.model, settings.revision)
    log.info("Loading %s", settings.model)
    config = parse_config(source.read_json("config.json", required=True))
    if (settings.max_model_len or 0) > config.max_position_embeddings:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the model's "
            f"{config.max_position_embeddings} positions. Lower it."
        )
    tokenizer = Tokenizer(source)
    backend = load_backend(config, locate_weights(Checkpoint(source), config.dimensions), settings)
    kv_tokens = backend.kv_pages * PAGE_TOKENS
    max_model_len = settings.max_model_len or min(config.max_position_embeddings, kv_tokens)
    log.info(
        "KV cache: %d tokens in %s; longest request: %d", kv_tokens, backend.kv_cache_dtype, max_model_len
    )
    return LoadedModel(
        name=settings.served_model_name or settings.model,
        config=config,
        tokenizer=tokenizer,
        backend=backend,
        max_model_len=max_model_len,
    )
