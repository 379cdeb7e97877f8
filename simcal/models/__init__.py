"""One folder per model family: parameters, paths, node surfaces and pricers.

Words used throughout:

    node        one path on one date
    deviation   vol x sqrt(expiry)
    z           ln(strike / forward) over the ATM deviation
    xi          the forward variance curve
    tile        LANES paths, which a kernel steps together, one in each lane
    reference   a model's accurate pricer
    surrogate   a fast pricer, usually a net, that stands in for it inside a stated domain
"""
