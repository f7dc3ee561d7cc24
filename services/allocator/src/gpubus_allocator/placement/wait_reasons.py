"""Why a pod waits, in words that its owner can act on."""

from collections import Counter
from contextlib import suppress
from itertools import islice, pairwise

from msgspec import Struct
from msgspec.structs import replace

from gpubus.model.devices import ALL_CORES
from gpubus.pods.requests import Ask
from gpubus.pods.resource_names import MIG_PREFIX, REPLICA_SUFFIX
from gpubus_allocator.ledger.cards import Kind, Price, price
from gpubus_allocator.ledger.entries import ALL_NODES, Candidate
from gpubus_allocator.ledger.index.bits import in_at_least, union
from gpubus_allocator.ledger.index.cards import Lane, largest_first
from gpubus_allocator.ledger.ledger import Ledger
from gpubus_allocator.ledger.quota_charge import NO_LIMIT, asked_charge
from gpubus_allocator.placement.budget import Budget, UnfinishedError
from gpubus_allocator.placement.card_search import Terms
from gpubus_allocator.placement.fit import fit
from gpubus_allocator.placement.node_filters import filter_stages, suitable
from gpubus_allocator.placement.place import Policies, place, quota_charges, within_quota

# Format: `plural verb|singular verb|rest of the sentence`.
_NODE_PHRASES = {
    "node_selector": "do not|does not| match its node selector or affinity",
    "cordoned": "are|is| cordoned",
    "taint": "have|has| a taint that it does not tolerate",
    "dra_node": "hand|hands| out devices only through DRA claims",
    "agent_not_serving": "have|has| an agent that is not serving kubelet",
    "unreadable_pod": "run|runs| a pod whose devices cannot be read",
    "insufficient_resource": "have|has| too little {} free",
    "anti_affinity": "run|runs| a pod whose anti-affinity excludes it",
    "own_anti_affinity": "are|is| near a pod that its anti-affinity excludes",
    "pod_affinity": "are|is| near no pod that its affinity asks for",
    "topology_spread": "would break|would break| its spread over {}",
    "host_port": "have|has| host port {} in use",
    "volume_zone": "cannot reach|cannot reach| the volume of its claim {}",
    "attach_limit": "have|has| as many volumes attached as the driver allows",
}
# From the nearest miss to the farthest.
_CARD_PHRASES = {
    "insufficient_cores": "have|has| too few cores free",
    "insufficient_memory": "have|has| too little memory free",
    "cards_in_use": "are|is| in use",
    "unhealthy": "are|is| unhealthy",
    "unknown": "are|is| in an unknown state",
    "cordoned": "are|is| cordoned",
    "uuid_mismatch": "are|is| excluded by its UUID lists",
    "limits_not_enforced": "are|is| on a node that enforces no limits",
    "memory_unknown": "have|has| unknown memory, and can only be taken whole",
    "mig_too_small": "are MIG instances|is a MIG instance| too small for it",
    "card_is_split": "are MIG instances|is a MIG instance|, which a whole-card request cannot use",
    "card_is_replicated": "are|is| handed out only as replicas, which take no size",
    "one_replica_each": "are|is| on a node that gives a container one replica at most",
    "mode_mismatch": "are|is| in another vgpu-mode",
    "model_mismatch": "are|is| of a model that it excludes",
}
# These concern the pod, and rule out all nodes at once.
_POD_PHRASES = {
    "volume_claim": "its claim {}",
    "needs_kube_scheduler": "its claim {} is not bound, so it needs schedulerName: gpubus-extended",
    "volume_in_use": "its claim {} is ReadWriteOncePod, and another pod uses it",
}
_RESERVED_CODES = {
    "preemption": "nominated",
    "nominated": "nominated",
    "replacement": "nominated",
    "starvation": "held",
}
_KEPT = {
    "nominated": "is promised to a nominated pod",
    "held": "is kept for a pod that has waited longer",
}
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
_STATE_CODES = {
    "unhealthy": "cards_unhealthy",
    "unknown": "cards_unknown",
    "cordoned": "cards_cordoned",
}
_NODES_SAMPLED = 20
_RESERVATIONS_SAMPLED = 1000
_RESERVED_NODES_TRIED = 3


class Waiting(Struct, frozen=True):
    reason: str
    message: str


SEARCH_LIMIT = Waiting(
    "search_limit",
    "no arrangement of its containers was found within the limit of the search; "
    "give fewer containers a device, or make more of their requests alike",
)


def explain(ledger: Ledger, candidate: Candidate, budget: Budget) -> Waiting:
    """For a pod that `place` found no node for. Raises `UnfinishedError`."""
    stages = list(filter_stages(ledger, candidate, budget, explaining=True))
    if not stages[0][1]:
        where = f"node {candidate.bound_to} has no" if candidate.bound_to else "no node has a"
        if candidate.among != ALL_NODES:
            where = "no node that its own rules allow has a"
        return Waiting("no_nodes", f"{where} gpubus agent")
    if reserved := _explain_reserved(ledger, candidate):
        return reserved
    dropped: dict[str, int] = {}
    for (_, before), (code, after) in pairwise(stages):
        if before != after:
            dropped[code] = dropped.get(code, 0) | before ^ after
    clauses = [_node_clause(ledger, code, nodes) for code, nodes in reversed(dropped.items())]
    if nodes := stages[-1][1]:
        on_cards = _explain_cards(ledger, candidate, nodes)
        return Waiting(on_cards.reason, "; ".join([on_cards.message, *clauses]))
    return Waiting([*dropped][-1].partition(":")[0], "; ".join(clauses))


def for_gang(member: Waiting, fitting: int, needed: int, required_label: str | None) -> Waiting:
    """`member` is why the first member that did not fit did not."""
    if member.reason == "quota_exceeded" or member is SEARCH_LIMIT:
        reason = member.reason
    else:
        reason = "gang_does_not_fit"
    within = f" with one value of {required_label}" if required_label else ""
    which = f"the {_ORDINALS[fitting]}" if fitting < len(_ORDINALS) else "the next"
    joint = " " if member.message.startswith(("needs", "would")) else " does not: "
    return Waiting(
        reason, f"{fitting} of {needed} members fit{within}; {which}{joint}{member.message}"
    )


def _explain_reserved(ledger: Ledger, candidate: Candidate) -> Waiting | None:
    """If the pod would fit, but for room that is kept for another."""
    codes = {
        one.booking.node: _RESERVED_CODES[one.cause]
        for one in islice(ledger.reservations.values(), _RESERVATIONS_SAMPLED)
        if one.cause != "binding"
    }
    nodes = codes and suitable(ledger, candidate) & union(map(ledger.node_index.named, codes))
    budget = Budget()
    for node in islice(ledger.members.within(nodes or 0), _RESERVED_NODES_TRIED):
        with ledger.what_if(), suppress(UnfinishedError):
            for uid, one in list(node.reservations.items()):
                if one.cause != "binding":
                    ledger.reserve(uid, None)
            if place(ledger, replace(candidate, among=node.bit), Policies(), budget):
                code = codes[node.name]
                return Waiting(code, f"the room that it needs on {node.name} {_KEPT[code]}")
    return None


def _counted(count: int, noun: str, phrase: str) -> str:
    several, one, rest = phrase.split("|")
    return f"1 {noun} {one}{rest}" if count == 1 else f"{count} {noun}s {several}{rest}"


def _node_clause(ledger: Ledger, code: str, nodes: int) -> str:
    code, _, resource = code.partition(":")
    if code in _POD_PHRASES:
        return _POD_PHRASES[code].format(resource)
    clause = _counted(nodes.bit_count(), "node", _NODE_PHRASES[code].format(resource))
    if code == "unreadable_pod":
        bookings = ledger.members.first(nodes).bookings.values()
        clause += f" ({next(booking.pod.key for booking in bookings if booking.unreadable)})"
    inventory = ledger.members.first(nodes).inventory
    if code == "agent_not_serving" and inventory and inventory.delivery.problem:
        clause += f" ({inventory.node}: {inventory.delivery.problem})"
    return clause


def _explain_cards(ledger: Ledger, candidate: Candidate, nodes: int) -> Waiting:
    request = candidate.request
    if not within_quota(ledger, candidate):  # first, since no further node would help
        return _explain_quota(ledger, candidate)
    for ask in largest_first(request):
        if not ledger.card_index.nodes_for([ask], request.preferences, nodes):
            return _explain_ask(ledger, candidate, ask, nodes)
    limited = ledger.quotas.allowance(candidate.pod.scope).measures
    if limited and _fits_without_quota(ledger, candidate, nodes):
        return _explain_quota(ledger, candidate)
    if len(request.asks) > 1:
        need = "each container would fit alone, but no node has room for all of them together"
    elif request.asks[0].paired:
        need = f"needs {request.asks[0].count} chips in whole pairs; no node has them free"
    else:
        where = "on one NUMA node" if request.preferences.same_numa else "on different GPUs"
        need = f"needs {request.asks[0].count} cards {where}; no node has them free"
    return Waiting("no_arrangement", need)


def _explain_quota(ledger: Ledger, candidate: Candidate) -> Waiting:
    """Names the limits that the pod would exceed on the cards that cost it most."""
    limits = list(ledger.quotas.limits(candidate.pod.scope))
    measures, dearest = tuple(limit.measure for limit in limits), []
    for ask in candidate.request.asks:
        charges = quota_charges(ledger, candidate, ask, measures).values()
        dearest.append((ask, tuple(map(max, zip(*charges, strict=True)))))
    pairs = zip(limits, asked_charge(dearest), strict=True)
    exceeded = ", ".join(str(limit) for limit, amount in pairs if amount > limit.left)
    return Waiting("quota_exceeded", f"would exceed its namespace's quota: {exceeded}")


def _fits_without_quota(ledger: Ledger, candidate: Candidate, nodes: int) -> bool:
    request, budget = candidate.request, Budget()
    nodes = ledger.card_index.nodes_for(largest_first(request), request.preferences, nodes)
    terms = Terms(policy="binpack", allowance=NO_LIMIT, names=ledger.names)
    sample = islice(ledger.members.within(nodes), _NODES_SAMPLED)
    try:
        return any(fit(node, request, terms, budget) for node in sample)
    except UnfinishedError:
        return False


def _explain_ask(ledger: Ledger, candidate: Candidate, ask: Ask, nodes: int) -> Waiting:
    preferences = candidate.request.preferences
    counts: Counter[str] = Counter()
    unhealthy = 0
    most_free: tuple[int, str] = (-1, "")
    for lane in ledger.card_index.lanes:
        for kind, of_kind in lane.kinds.masks.items():
            quote = price(ask, preferences, kind)
            if isinstance(quote, str):
                counts[quote] += (of_kind & nodes).bit_count()
                continue
            misses = _misses(lane, kind, quote, candidate, of_kind & nodes)
            counts.update({code: cards.bit_count() for code, cards in misses.items()})
            unhealthy |= misses["unhealthy"]
            if short := lane.free_mib.highest(misses["insufficient_memory"]):
                found = lane.free_mib.first_value(short), ledger.members.first(short).name
                most_free = max(most_free, found, key=lambda pair: pair[0])
    codes = [code for code in _CARD_PHRASES if counts[code]]
    container = f"container {ask.container} " if len(candidate.request.asks) > 1 else ""
    clauses = [f"{container}needs {_need(ask, preferences.alone)}"]
    if counts["fits"]:
        clauses[0] += f", and {_most_fitting(ledger, candidate, ask, nodes)}"
    elif not codes:
        return Waiting("no_such_device", f"{clauses[0]}; no node has {ask.resource}")
    for code in codes:
        if code == "insufficient_memory" and not counts["fits"]:
            clauses.append(f"the most free is {most_free[0]} on {most_free[1]}")
        else:
            xids = _xids(ledger, unhealthy) if code == "unhealthy" else ""
            clauses.append(_counted(counts[code], "card", _CARD_PHRASES[code]) + xids)
    reason = "too_few_cards" if counts["fits"] else _STATE_CODES.get(codes[0], codes[0])
    return Waiting(reason, "; ".join(clauses))


def _misses(
    lane: Lane, kind: Kind, cost: Price, candidate: Candidate, cards: int
) -> dict[str, int]:
    """Sorts a lane's cards of one kind by the first rule that each fails."""
    allowed = lane.allowed(kind, candidate.request.preferences, cards)
    usable = allowed & lane.states["usable"]
    vacant = usable & lane.states["idle" if cost.exclusive else "open"]
    roomy = lane.free_mib.at_least(cost.memory_mib, vacant)
    fitting = lane.affording(cost, roomy)
    return {
        "uuid_mismatch": cards ^ allowed,
        **{state: allowed & lane.states[state] for state in _STATE_CODES},
        "cards_in_use": usable ^ vacant,
        "insufficient_memory": vacant ^ roomy,
        "insufficient_cores": roomy ^ fitting,
        "fits": fitting,
    }


def _most_fitting(ledger: Ledger, candidate: Candidate, ask: Ask, nodes: int) -> str:
    index, preferences = ledger.card_index, candidate.request.preferences
    lanes = index.cards_for(index.prices(ask, preferences), preferences, nodes)
    count = next(n for n in range(min(ask.count, len(lanes)), 0, -1) if in_at_least(n, lanes))
    return f"{ledger.members.first(in_at_least(count, lanes)).name} has {count}"


def _need(ask: Ask, alone: bool) -> str:
    if ask.resource.startswith(MIG_PREFIX) or ask.resource.endswith(REPLICA_SUFFIX):
        return f"{ask.count} of {ask.resource}"
    cards = "one card" if ask.count == 1 else f"each of {ask.count} cards"
    if ask.memory_percent == 100 and ask.cores == ALL_CORES:
        return "one whole card" if ask.count == 1 else f"{ask.count} whole cards"
    memory = f"{ask.memory_mib} MiB" if ask.memory_mib else f"{ask.memory_percent}% of the memory"
    cores = f" and {ask.cores}% of the cores" if ask.cores else ""
    return f"{memory}{cores} on {cards}{', alone' if alone else ''}"


def _xids(ledger: Ledger, nodes: int) -> str:
    sample = islice(ledger.members.within(nodes), _NODES_SAMPLED)
    xids = sorted({card.xid for node in sample for card in node.cards if card.xid})
    return f" (Xid {', '.join(map(str, xids))})" if xids else ""
