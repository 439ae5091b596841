import pytest

from modelfleet.decide.load_watch import ScrapeTarget
from modelfleet.runtimes.vllm_dialect import METRICS
from modelfleet.scaling.load import PodLoad
from modelfleet.telemetry.fetch import LARGEST_PAGE_BYTES
from modelfleet.telemetry.scrape import Scraper

QUEUE = "vllm:num_requests_waiting"
FILLINGS = [f"{QUEUE} 1\n", 'a="",', "a", " ", ",", "{", '"', "\\", ',a="', ',a="\\', "9"]


@pytest.fixture
def read(site, session):
    scraper = Scraper(session)

    async def read(page):
        site.pages.update({"/metrics": page} if page else {})
        return await scraper.read(ScrapeTarget("revision", "pod", site.address, "/metrics", METRICS))

    return read


async def test_rates_begin_with_the_second_page_and_skip_an_impossible_one(read):
    loads = [await read(f"{QUEUE} 3\nvllm:prompt_tokens_total {count}") for count in (5, "9" * 400, 9)]
    assert loads[:2] == [PodLoad(waiting=3)] * 2
    assert loads[2].rates.prefilled > 0


async def test_a_refusal_or_a_page_over_the_limit_is_unknown(read):
    assert await read(None) is None
    assert await read(f"{QUEUE} 3\n#".ljust(LARGEST_PAGE_BYTES)) == PodLoad(waiting=3)
    assert await read(f"{QUEUE} 3\n#".ljust(LARGEST_PAGE_BYTES + 1)) is None


@pytest.mark.parametrize("filling", FILLINGS)
async def test_megabytes_of_wanted_lines_are_unknown_and_other_lines_are_skipped(read, filling):
    bulk = filling * (3_900_000 // len(filling))
    assert await read(f"{QUEUE}{{{bulk}}} 1") is None
    assert await read(f"{QUEUE} 3\nother{{{bulk.replace(QUEUE, 'other')}}} 1") == PodLoad(waiting=3)


@pytest.mark.parametrize("filling", FILLINGS[1:])
async def test_the_longest_line_that_is_parsed_is_read_whatever_it_holds(read, filling):
    assert await read(f"{QUEUE}{{{filling * (260_000 // len(filling))}}} 1") == PodLoad(waiting=1)
