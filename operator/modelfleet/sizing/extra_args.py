"""Says in a plan what `engine.extraArgs` changes: what was counted, and what could not be."""

import re
from collections.abc import Iterator

from modelfleet.api.extra_args import split_arguments
from modelfleet.api.units import format_bytes
from modelfleet.sizing.replica import ReplicaFit

# Engines gain flags with each release, so those that change memory are known by a word in their names.
_MEMORY_WORDS = frozenset(
    """
    mem memory ram swap offload offloading hicache hierarchical mlock mmap moe experts expert eplb ep kt
    kv block page mamba ssm swa sliding checkpoints cache chunked
    dtype quantization quant overrides override lora loras adapter vector mm mmproj multimodal image video
    parallel dp dcp nnodes graph cudagraph compilation compile spec speculative draft
    ot otd cmoe ncmoe cmoed ncmoed nkvo cram ctxcp mmu fa flash cc
    """.split()  # noqa: SIM905
)
# These have such a word, and take no memory to speak of.
_HARMLESS = re.compile(r"metrics|report|generation-config|trust-request|hash|cache-reuse|threads|load-format")
_NEEDS_TASK = (
    "--runner",
    "--convert",
    "--task",
    "--is-embedding",
    "--embedding",
    "--embeddings",
    "--rerank",
    "--reranking",
)
_ADAPTERS = ("--lora-modules", "--lora-paths")
_MOST_NAMED = 8


def uncounted_flags(replica: ReplicaFit) -> list[str]:
    """List the flags that may change memory, and that the plan does not count."""
    flags, found = replica.setup.flags, []
    for flag, values in flags.values.items():
        if replica.profile.counts(flags, flag):
            continue
        # TensorRT-LLM's `--set key=value` names a setting in its value.
        name = " ".join(values).partition("=")[0] if flag == "--set" else flag
        is_file = flag == "--config"
        if is_file or (_MEMORY_WORDS & set(re.split(r"[-_.]", name)) and not _HARMLESS.search(name)):
            found.append(name[:60])
    return found[:_MOST_NAMED]


def extra_args_assumptions(replica: ReplicaFit) -> Iterator[str]:
    setup = replica.setup
    items = setup.spec.engine.extra_args
    if split_arguments(items) != items:
        yield "An item of engine.extraArgs holds a flag and its value, and is passed as separate arguments."
    if counted := [flag for flag in setup.flags.values if replica.profile.counts(setup.flags, flag)]:
        yield f"The plan's memory counts {', '.join(counted)} in engine.extraArgs."


def extra_args_warnings(replica: ReplicaFit) -> Iterator[str]:
    spec, flags = replica.setup.spec, replica.setup.flags
    if uncounted := uncounted_flags(replica):
        yield (
            f"engine.extraArgs has {', '.join(uncounted)}, which may change the engine's memory. "
            "The plan does not count that, so compare it with status.measured."
        )
    if offloaded := replica.offloaded_bytes * replica.setup.gpus:
        yield (
            f"engine.extraArgs offloads {format_bytes(offloaded)} of weights to the host's memory, which the "
            "pod requests. It will run far slower than the plan's speeds, which assume weights on the GPU."
        )
    if flags.has(*_ADAPTERS):
        yield (
            f"The engine loads the adapters of {next(filter(flags.has, _ADAPTERS))} itself: they are not "
            "inspected, pinned or cached, and the gateway does not route their names."
        )
    flag = next(filter(flags.has, _NEEDS_TASK), None)
    if flag and replica.generates and flags.text(flag) not in ("generate", "auto"):
        yield f"engine.extraArgs has {flag}, but the plan is for a chat model. Set task to embed or rerank."
    if any(re.match(r"--[\w-]+=\S+\s+--[a-z]", item) for item in spec.engine.extra_args):
        yield "An item of engine.extraArgs seems to hold several flags, but is one argument. Split it."
