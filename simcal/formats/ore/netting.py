"""ORE's netting set definitions and their margin agreements."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from simcal.errors import InputError, one_of
from simcal.files import PathLike
from simcal.formats.ore.nodes import Node
from simcal.market.dates import DAYS_PER_YEAR, tenor, tenor_years
from simcal.trades.netting import Collateral, Credit, NettingSet

_DETAILS = ("NettingSetId", "AgreementType", "CallType", "InitialMarginType", "LegalEntityId")


def netting_set_id(node: Node) -> str:
    """Return the id in an envelope or a definition. ORE tells sets apart by their details too."""
    details = [node.text(f"NettingSetDetails/{name}", "") for name in _DETAILS]
    plain = node.text("NettingSetId", "")
    return "/".join(details).rstrip("/") or plain


def read_ore_netting_sets(
    path: PathLike,
    counterparty: Credit | Mapping[str, Credit] | None = None,
    *,
    only: Collection[str] | None = None,
) -> list[NettingSet]:
    """Read ORE's netting.xml, or `only` some of its sets. Terms that simcal cannot apply are an error.

    The file holds no credit, so give the `counterparty`: one for all, or by netting set.
    """
    nodes: dict[str, Node] = {}
    for node in Node.of_file(path, "NettingSetDefinitions").all("NettingSet"):
        if not (id := netting_set_id(node)) or id in nodes:
            raise InputError(f"{path}: each netting set needs an id of its own, not {id!r}")
        nodes[id] = node
    credits = counterparty if isinstance(counterparty, Mapping) else dict.fromkeys(nodes, counterparty)
    for id in (*credits, *(only or ())):
        if id not in nodes:
            one_of(f"a netting set of {path}", id, nodes)
    sets = []
    for id in nodes if only is None else dict.fromkeys(only):
        try:
            is_margined = nodes[id].flag("ActiveCSAFlag", True)
            collateral = _collateral(nodes[id].child("CSADetails")) if is_margined else None
        except InputError as error:
            raise InputError(
                f"{path}, netting set {id!r}: {error}. "
                "Leave it out with `only`, and give a NettingSet of your own"
            ) from None
        sets.append(NettingSet(id, credits.get(id), collateral))
    return sets


def _collateral(terms: Node) -> Collateral:
    for side in ("Pay", "Receive"):
        terms.accept(f"CollateralCompoundingSpread{side}", 0)
    for side in ("Call", "Post"):
        terms.accept(f"MarginingFrequency/{side}Frequency", "1D")
    terms.accept("IndependentAmount/IndependentAmountType", "FIXED")
    terms.accept("ApplyInitialMargin", False)
    # ORE holds cash in the agreement's currency too. The others matter only with initial margin or a balance.
    terms.skip("Index", "EligibleCollaterals", "InitialMarginType", "NonExemptIMRegulations")
    terms.skip("CalculateIMAmount", "CalculateVMAmount")
    sides = {"Bilateral": (True, True), "CallOnly": (True, False), "PostOnly": (False, True)}
    they_post, we_post = terms.choice("Bilateral", sides, "Bilateral")
    theirs, ours = terms.number("ThresholdReceive", 0), terms.number("ThresholdPay", 0)
    theirs, ours = theirs if they_post else math.inf, ours if we_post else math.inf
    if (held := terms.number("IndependentAmount/IndependentAmountHeld", 0)) and (theirs or ours):
        # ORE adds the amount to the value before the thresholds apply, which only moves them.
        theirs, ours, held = theirs - held, ours + held, 0.0
        if min(theirs, ours) < 0:
            raise InputError("its independent amount is larger than the threshold that it counts towards")
    transfer = terms.number("MinimumTransferAmountReceive", 0)
    if transfer != terms.number("MinimumTransferAmountPay", 0):
        raise InputError("its minimum transfers to pay and to receive differ")
    if (period := tenor(terms.text("MarginPeriodOfRisk", "2W"))) is None:
        raise InputError("its MarginPeriodOfRisk must be a tenor such as 2W")
    currency = terms.text("CSACurrency", "") or None
    terms.check_all_read()
    return Collateral(
        threshold=theirs,
        own_threshold=ours,
        minimum_transfer=transfer,
        independent_amount=held,
        margin_period_days=round(tenor_years(period, None) * DAYS_PER_YEAR),
        currency=currency,
    )
