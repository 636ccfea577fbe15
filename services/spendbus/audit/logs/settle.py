"""A Claude Code session's spend. Recorded totals say how much; calls say when, and add what the totals lack."""

from collections import defaultdict
from collections.abc import Iterator

from spendbus.audit.logs.copies import Owned
from spendbus.audit.logs.scan import Call, summed
from spendbus.audit.logs.sessions import Session, merged
from spendbus.audit.logs.totals import Counts, Rise, Totals, added, family
from spendbus.audit.spend import Spend, bucket_of
from spendbus.prices import ModelPrice, Prices
from spendbus_events.usage import Tokens

_ROUNDING_NANO_USD = 1000
_USUAL_PROPORTIONS = ModelPrice(input=3, output=15).rates
_LIST = Prices()
_NO_TOKENS = Tokens()


def settle(name: str, owned: Owned, totals: Totals, prices: Prices) -> Session:
    recorded = [total for piece in owned.pieces for total in piece.totals]
    rises: dict[str, list[Rise]] = defaultdict(list)
    for rise in totals.rises(name) if recorded else ():
        rises[family(rise.model)].append(rise)
    until_s = max((total.covers_until_s for total in recorded if total.models), default=-1.0)
    covered: dict[str, list[Call]] = defaultdict(list)
    rest: list[Call] = []
    for call in owned.calls:
        is_covered = rises and (not call.cut_off if call.streamed else call.at_s <= until_s)
        (covered[family(call.model)] if is_covered else rest).append(call)
    for model in sorted(covered.keys() - rises.keys()):
        # A gateway may answer under another name than the one that the total has.
        needs = added(map(_counts, covered[model]))[:4]
        holds = {other: added(r.counts for r in each) for other, each in rises.items() if other not in covered}
        if other := next(
            (o for o, has in holds.items() if all(a >= b for a, b in zip(has, needs, strict=False))), None
        ):
            covered[other] = covered.pop(model)
        else:
            rest += covered.pop(model)
    spends = [spend for call in summed(rest) if (spend := _estimated(name, call, prices)).tokens != _NO_TOKENS]
    for model, each in rises.items():
        spends += _reconciled(name, summed(covered[model]), sorted(each, key=lambda rise: rise.total.at_s), prices)
    started_s = min(piece.started_at_s for piece in owned.pieces)
    if owned.origins:
        started_s = min((call.at_s for call in owned.calls), default=started_s)
    results = sorted((total for total in recorded if total.failed is not None), key=lambda total: total.at_s)
    ended_s = max(piece.ended_at_s for piece in owned.pieces)
    return Session(name, "claude", started_s, ended_s, bool(results and results[-1].failed), merged(spends))


def _counts(call: Call) -> Counts:
    return Counts(call.input, call.output, call.cache_read, call.cache_write, call.one_hour, call.searches)


def _provider(model: str) -> str | None:
    return "bedrock" if "anthropic." in model else "anthropic" if model.startswith("claude") else None


def _estimated(name: str, call: Call, prices: Prices) -> Spend:
    five_minutes, at_s = call.cache_write - call.one_hour, bucket_of(call.at_s)
    tokens = Tokens(call.input, call.output, 0, call.cache_read, five_minutes, call.one_hour, call.searches)
    nano_usd = prices.cost(
        call.model, tokens, at_s=at_s, context=call.size, terms={"speed": "fast"} if call.fast else None
    ).nano_usd
    known = nano_usd is not None
    provider = _provider(call.model)
    return Spend(name, at_s, call.model, tokens, nano_usd, provider, estimated=known, incomplete=call.streamed)


def _reconciled(name: str, calls: list[Call], rises: list[Rise], prices: Prices) -> Iterator[Spend]:
    model = calls[0].model if calls and family(calls[0].model) == family(rises[0].model) else rises[0].model
    seen, recorded = added(map(_counts, calls)), added(rise.counts for rise in rises)
    parts = [(bucket_of(call.at_s), _counts(call)) for call in calls]

    # Compaction and other side calls have no line. They belong to the first total that shows them.
    left = recorded.beyond(seen)
    so_far = Counts()
    for rise in rises[:-1]:
        so_far, at_s = added([so_far, rise.counts]), bucket_of(rise.total.at_s)
        unseen = so_far.beyond(added(counts for bucket_s, counts in parts if bucket_s <= at_s))
        still_left = left.beyond(unseen)
        parts.append((at_s, left.beyond(still_left)))
        left = still_left
    parts.append((bucket_of(rises[-1].total.at_s), left))
    parts = [part for part in parts if any(part[1])] or parts[-1:]

    costs = [_cost(rise, prices) for rise in rises]
    if any(missed := seen.beyond(recorded)):  # As when a process was killed before it wrote its total.
        costs.append((prices.cost(model, missed.tokens, at_s=parts[0][0], context=0).nano_usd, True))
    known = [cost for cost, _ in costs if cost is not None]
    weights = [_USUAL_PROPORTIONS.cost_nano_usd(counts.tokens) or 1 for _, counts in parts]
    shares = zip(_shares(sum(known), weights), _shares(sum(r.nano_usd for r in rises), weights), strict=True)
    estimated, incomplete = bool(known) and any(flag for _, flag in costs), 0 < len(known) < len(costs)
    for (at_s, counts), (cost, figure) in zip(parts, shares, strict=True):
        provider = _provider(model)
        yield Spend(
            name, at_s, model, counts.tokens, cost if known else None, provider, {}, figure, estimated, incomplete
        )


def _cost(rise: Rise, prices: Prices) -> tuple[int | None, bool]:
    """And whether it is an estimate."""
    model, tokens, at_s, basis = rise.model, rise.counts.tokens, bucket_of(rise.total.at_s), rise.usage.cost_basis
    listed = _LIST.cost(model, tokens, at_s=at_s, context=0).nano_usd
    # For a model that it does not know, the CLI's figure is a guess. Older versions do not say when.
    guessed = basis == "unknown" or (not basis and (rise.total.has_guess or (listed is None and rise.total.turn)))
    mispriced = False
    if listed is not None and rise.counts.one_hour and abs(listed - rise.nano_usd) > _ROUNDING_NANO_USD:
        at_5m = _LIST.cost(model, rise.counts._replace(one_hour=0).tokens, at_s=at_s, context=0).nano_usd or 0
        mispriced = abs(at_5m - rise.nano_usd) <= _ROUNDING_NANO_USD
    if guessed or mispriced or prices.names(model):
        return prices.cost(model, tokens, at_s=at_s, context=0).nano_usd, True
    contracted = basis != "list" if basis else rise.nano_usd < (listed or 0) - _ROUNDING_NANO_USD
    return prices.cost(model, tokens, reported_nano_usd=rise.nano_usd, contracted=contracted).nano_usd, False


def _shares(whole: int, weights: list[int]) -> list[int]:
    all_weights = sum(weights)
    shares = [whole * weight // all_weights for weight in weights]
    shares[-1] += whole - sum(shares)
    return shares
