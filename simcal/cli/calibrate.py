"""simcal calibrate"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from simcal.cli.options import Json, fixed_parameter

if TYPE_CHECKING:
    from simcal.calibration.quote_fit import QuoteFit

Range = tuple[float, float] | None
_LISTED_PIECES = 12


def calibrate(
    file: Annotated[Path, typer.Argument(help="Quotes: CSV, Excel, Parquet or ORE market data.")],
    model: Annotated[
        str, Option(help="heston, bates, rough-heston, rough-bergomi, bergomi or local-vol.")
    ] = "heston",
    curve: Annotated[
        str | None, Option(help="Forward variance: flat, or piecewise (local-vol's default).")
    ] = None,
    weights: Annotated[str | None, Option(help="equal, atm, vega or bid-ask.")] = None,
    fix: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Hold a parameter. Repeatable.")
    ] = None,
    expiries: Annotated[Range, Option(metavar="LOW HIGH", help="Fit only these expiries, in years.")] = None,
    z: Annotated[Range, Option(metavar="LOW HIGH", help="Fit only this standardised moneyness.")] = None,
    all_quotes: Annotated[bool, Option("--all-quotes", help="Apply no default filter.")] = False,
    date: Annotated[str | None, Option(help="The quotes' date, as YYYY-MM-DD.")] = None,
    underlying: Annotated[str | None, Option(help="Which one, where the file has several.")] = None,
    column: Annotated[
        list[str] | None, Option(metavar="NAME=TITLE", help="The file's title for a column. Repeatable.")
    ] = None,
    code: Annotated[
        list[str] | None, Option(metavar="NAME:CELL=MEANING", help="As in type:1=put. Repeatable.")
    ] = None,
    unit: Annotated[
        list[str] | None, Option(metavar="NAME=UNIT", help="As in rate=% or expiry=months. Repeatable.")
    ] = None,
    row: Annotated[
        list[str] | None, Option(metavar="TITLE=VALUE", help="Read only the rows with this cell. Repeatable.")
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="The order in dates such as 03/04/2025.")
    ] = None,
    expiry: Annotated[str | None, Option(help="Of every row, where the file has none.")] = None,
    exercise: Annotated[str | None, Option(help="european or american. By default, as prices show.")] = None,
    delta: Annotated[str | None, Option(help="spot or forward, optionally with -premium-adjusted.")] = None,
    atm: Annotated[str | None, Option(help="forward, spot or delta-neutral.")] = None,
    butterfly: Annotated[str | None, Option(help="smile or broker.")] = None,
    spot: Annotated[float | None, Option(help="In place of the file's.")] = None,
    rate: Annotated[float | None, Option(help="Continuous, in decimals; in place of the file's.")] = None,
    dividend: Annotated[float | None, Option(help="A yield, likewise.")] = None,
    cash_dividend: Annotated[
        list[str] | None, Option(metavar="EX-DATE=AMOUNT", help="As in 2025-03-06=1.25. Repeatable.")
    ] = None,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None,
    as_json: Json = False,
) -> None:
    """Fit a model to a file of option quotes.

    By default every expiry is fitted for z from -2.5 to 1.5, weighted evenly in sqrt(time). Quotes that you
    select weigh the same. z is ln(strike / forward) / (ATM vol x sqrt(expiry)).
    """
    from simcal.calibration.quote_fit import fit_quotes
    from simcal.cli.terminal import print_json, telling_of_compilation
    from simcal.formats.quotes.reader import read_quotes
    from simcal.models.catalogue import find_model

    kind, fixed = find_model(model), dict(map(fixed_parameter, fix or ()))
    with telling_of_compilation():
        quotes = read_quotes(
            file,
            columns=_pairs(column, "--column", "strike=K"),
            codes=_codes(code),
            unit=_pairs(unit, "--unit", "rate=%"),
            row=_pairs(row, "--row", "Exchange=C") or None,
            day_first=day_first,
            date=date,
            underlying=underlying,
            expiry=expiry,
            spot=spot,
            rate=rate,
            dividend=dividend,
            cash_dividends=_amounts(cash_dividend),
            exercise=exercise,
            delta=delta,
            atm=atm,
            butterfly=butterfly,
            sheet=sheet,
        )
        curve = curve or kind.numerics.default_curve
        options: dict[str, Any] = {"curve": curve, "weights": weights, "fixed": fixed}
        options |= {"expiries": expiries, "z": z, "all_quotes": all_quotes}
        result = fit_quotes(quotes, kind, rate=rate, anchor=False, **options)
    if as_json:
        print_json(fit_facts(result))
    else:
        print_fit(result, file.name, "--expiries, --z or --all-quotes")


def _pairs(texts: list[str] | None, option: str, example: str) -> dict[str, str]:
    for text in texts or ():
        if not text.partition("=")[2]:
            raise typer.BadParameter(f"write it as in {example}, not {text!r}", param_hint=option)
    return dict(text.split("=", 1) for text in texts or ())


def _amounts(texts: list[str] | None) -> dict[str, float]:
    option, example = "--cash-dividend", "2025-03-06=1.25"
    try:
        return {date: float(amount) for date, amount in _pairs(texts, option, example).items()}
    except ValueError:
        raise typer.BadParameter(f"write each as in {example}", param_hint=option) from None


def _codes(texts: list[str] | None) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for text, meaning in _pairs(texts, "--code", "type:1=put").items():
        if ":" not in text:
            raise typer.BadParameter(f"write it as in type:1=put, not {text}={meaning}", param_hint="--code")
        name, cell = text.split(":", 1)
        found.setdefault(name, {})[cell] = meaning
    return found


def fit_facts(result: QuoteFit) -> dict[str, Any]:
    """Describe a fit to quotes as plain data, for `--json` and for `print_fit`."""
    from simcal.calibration.protocol import Status

    quotes, fit = result.quotes, result.fit
    return {
        "model": result.model.name,
        "params": dict(zip(fit.param.values.tolist(), fit.params.values.tolist(), strict=True)),
        **({"xi_times": fit.pieces} if fit.pieces else {}),
        "fit_error": float(fit.fit_error),
        "max_error": float(abs(fit.model_vol - fit.vol).max()),
        "status": Status(int(fit.status)).name.lower(),
        "quotes": len(quotes),
        "filter": result.filter,
        "left_out": quotes.left_out,
        "date": quotes.date and str(quotes.date),
        "underlying": quotes.underlying,
        "curves": result.curves,
        "notes": quotes.notes,
    }


def print_fit(result: QuoteFit, source: str | None, how_to_filter: str) -> None:
    facts = fit_facts(result)
    lines = [
        ", ".join(f"{name} {value:.5g}" for name, value in facts["params"].items()),
        f"Fit error {1e4 * facts['fit_error']:.1f} bp of vol RMS, {1e4 * facts['max_error']:.0f} bp at most."
        + " A parameter is at its bound." * (facts["status"] == "at_bound"),
        f"Filter: {result.filter}. Change it with {how_to_filter}.",
        *(f"Left out {count:,}: {reason}" for reason, count in facts["left_out"].items()),
        *facts["notes"],
        result.curves,
    ]
    if surface := result.market.surface:
        met = surface.met
        within = "inside their spreads" if (surface.quotes.ask > surface.quotes.bid).any() else "within 10 bp"
        lines.insert(
            2, f"Anchored to a surface that meets {met.sum():,} of all {len(met):,} quotes {within}."
        )
    if len(times := facts.get("xi_times", ())) > _LISTED_PIECES:
        params = list(facts["params"].items())
        levels = [value for _, value in params[: len(times)]]
        lines[0] = ", ".join(f"{name} {value:.5g}" for name, value in params[len(times) :])
        lines[0] += f"; xi has {len(times)} pieces, from {min(levels):.3g} to {max(levels):.3g}"
    elif times:
        lines.insert(
            1, f"The xi pieces end at {', '.join(f'{time:.3g}' for time in facts['xi_times'])} years."
        )
    dated = f" of {facts['date']}" if facts["date"] else ""
    print(
        f"Fitted {facts['model']} to {facts['quotes']:,} quotes{dated}" + f" ({source})" * bool(source),
        *lines,
        sep="\n  ",
    )
