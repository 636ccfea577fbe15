import random
import time
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data import providers

from spendbus.price_list import as_listed, listed
from spendbus_events.usage import Tokens


@pytest.mark.parametrize("provider", ["anthropic", "openai", "google", "perplexity", "deepseek"])
def test_kept_rates_give_the_lists_own_price(provider):
    draw, at_s = random.Random(1), time.time() // 900 * 900
    for model in next(each for each in providers if each.id == provider).models:
        for most, terms in ((20_000, None), (400_000, None), (20_000, {"speed": "fast"})):
            tokens = Tokens(*(draw.randrange(most) * (kind != 2) for kind in range(6)), web_searches=draw.randrange(3))
            when = {"genai_request_timestamp": datetime.fromtimestamp(at_s, UTC), "price_context": terms}
            try:
                price = genai_prices.calc_price(as_listed(tokens), model.id, provider_id=provider, **when)
            except LookupError:
                assert listed(model.id, tokens.context, at_s, provider, terms) is None
                continue
            ours = listed(model.id, tokens.context, at_s, provider, terms).cost_nano_usd(tokens)
            assert ours == pytest.approx(float(price.total_price) * 1e9, abs=1), model.id
