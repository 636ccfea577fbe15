"""An agent loop with no model behind it."""

TOKENS = {"input_tokens": 1000, "output_tokens": 100}


async def pay(run, usd, **how):
    """One call. Gives the levels of the notices that it was handed."""
    async with run.call(**how) as call:
        call.record(model="m", usage=TOKENS, cost_usd=usd)
    return [text.split()[2].rstrip(":").lower() for text in call.notices]
