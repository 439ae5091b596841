"""Asks an endpoint every case."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import aiohttp

from modelfleet.api.base import Json
from modelfleet.measure.endpoint import OpenAiEndpoint, refusal_text
from modelfleet.measure.errors import MeasureError
from modelfleet.measure.eval.cases import Case
from modelfleet.measure.eval.comparison import Comparison, GradedAnswer, Score, compare, score_of
from modelfleet.measure.eval.grading import is_right

_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class EvalOptions:
    concurrency: int = 4
    max_tokens: int = 256
    """For a case that sets none."""
    timeout_seconds: float = 300
    retry_delays_seconds: tuple[float, ...] = (1, 3, 9)


class _Refused(Exception):
    """Asking this case again would not help."""


class _Failed(Exception):
    """It may pass."""


async def compare_endpoints(
    baseline: OpenAiEndpoint,
    candidate: OpenAiEndpoint,
    cases: Sequence[Case],
    asking: EvalOptions | None = None,
    on_answer: Callable[[], None] = lambda: None,
) -> Comparison:
    """The candidate goes first, as it is the likelier not to answer."""
    new = await score_endpoint(candidate, cases, asking, on_answer)
    return compare(await score_endpoint(baseline, cases, asking, on_answer), new)


async def score_endpoint(
    endpoint: OpenAiEndpoint,
    cases: Sequence[Case],
    asking: EvalOptions | None = None,
    on_answer: Callable[[], None] = lambda: None,
) -> Score:
    """Raises MeasureError where the endpoint is down or answers no case, which is not a score of zero."""
    asking = asking or EvalOptions()
    pending = iter(enumerate(cases))
    answers: dict[int, GradedAnswer] = {}
    failures = 0

    async def work(session: aiohttp.ClientSession) -> None:
        nonlocal failures
        for index, case in pending:
            answer = GradedAnswer(id=case.id, expected=list(case.expected))
            try:
                output, cut_short = await _ask_patiently(session, endpoint, case, asking)
                outcome = {"output": output, "right": is_right(case, output), "cut_short": cut_short}
                failures = 0
            except (_Refused, _Failed) as error:
                outcome = {"error": str(error)}
                failures += isinstance(error, _Failed)
                if failures >= _FAILURES_IN_A_ROW:
                    raise MeasureError(f"{endpoint.url} failed {failures} cases in a row: {error}") from None
            answers[index] = answer.model_copy(update=outcome)
            on_answer()

    try:
        async with endpoint.session() as session, asyncio.TaskGroup() as group:
            for _ in range(asking.concurrency):
                group.create_task(work(session))
    except* MeasureError as errors:
        raise errors.exceptions[0] from None
    score = score_of(endpoint.url, endpoint.model, [answers[index] for index in range(len(cases))])
    if score.unanswered == score.cases:
        raise MeasureError(f"{endpoint.url} answered no case: {score.answers[0].error}")
    return score


async def _ask_patiently(
    session: aiohttp.ClientSession, endpoint: OpenAiEndpoint, case: Case, asking: EvalOptions
) -> tuple[str, bool]:
    for delay in asking.retry_delays_seconds:
        try:
            return await _ask(session, endpoint, case, asking)
        except _Failed:
            await asyncio.sleep(delay)
    return await _ask(session, endpoint, case, asking)


async def _ask(
    session: aiohttp.ClientSession, endpoint: OpenAiEndpoint, case: Case, asking: EvalOptions
) -> tuple[str, bool]:
    """The output, and whether the token limit ended it."""

    async def post(route: str, prompt: Json) -> tuple[str, bool]:
        body = {"model": endpoint.model, "temperature": 0, "max_tokens": case.max_tokens or asking.max_tokens}
        try:
            async with (
                asyncio.timeout(asking.timeout_seconds),
                session.post(
                    f"{endpoint.url}/{route}", json=body | prompt, allow_redirects=False
                ) as response,
            ):
                data = await response.read()
        except TimeoutError:
            raise _Failed(f"no answer in {asking.timeout_seconds:g} s.") from None
        except aiohttp.ClientError as error:
            raise _Failed(f"{error}.") from None
        if response.status == 200:
            return _output(data)
        message = refusal_text(response.status, data)
        is_passing = response.status in (408, 429) or response.status >= 500
        raise endpoint.misaddressed(response.status, message) or (_Failed if is_passing else _Refused)(
            message
        )

    try:
        return await post("chat/completions", {"messages": case.messages})
    except _Refused as refusal:
        if "chat template" not in str(refusal):
            raise
    # A base model has none, and continues plain text.
    return await post("completions", {"prompt": "\n\n".join(one["content"] for one in case.messages)})


def _output(data: bytes) -> tuple[str, bool]:
    try:
        choice = json.loads(data)["choices"][0]
        text = (choice["message"].get("content") if "message" in choice else choice["text"]) or ""
        # JSON can carry half of a surrogate pair, which no file or terminal takes.
        return text.encode(errors="replace").decode(), choice.get("finish_reason") == "length"
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _Refused(f"the reply is not an OpenAI completion: {data[:80]!r}.") from None
