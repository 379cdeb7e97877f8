<!-- One curve for each currency. -->
<TodaysMarket>
  <Configuration id="default"/>
  <DiscountingCurves id="default">
    <DiscountingCurve currency="EUR">Yield/EUR/EUR</DiscountingCurve>
    <DiscountingCurve currency="USD">Yield/USD/USD</DiscountingCurve>
  </DiscountingCurves>
  <IndexForwardingCurves id="default">
    <Index name="EUR-ESTER">Yield/EUR/EUR</Index>
    <Index name="EUR-EURIBOR-6M">Yield/EUR/EUR</Index>
    <Index name="USD-SOFR">Yield/USD/USD</Index>
  </IndexForwardingCurves>
  <FxSpots id="default"><FxSpot pair="EURUSD">FX/EUR/USD</FxSpot></FxSpots>
  <FxVolatilities id="default">
    <FxVolatility pair="EURUSD">FXVolatility/EUR/USD/EURUSD</FxVolatility>
  </FxVolatilities>
  <DefaultCurves id="default">
    <DefaultCurve name="FUND">Default/EUR/FUND</DefaultCurve>
    <DefaultCurve name="CORPORATE">Default/EUR/CORPORATE</DefaultCurve>
  </DefaultCurves>
  <EquityCurves id="default">
    <EquityCurve name="INDEX">Equity/EUR/INDEX</EquityCurve>
    <EquityCurve name="ACME">Equity/USD/ACME</EquityCurve>
  </EquityCurves>
  <EquityVolatilities id="default">
    <EquityVolatility name="INDEX">EquityVolatility/EUR/INDEX</EquityVolatility>
    <EquityVolatility name="ACME">EquityVolatility/USD/ACME</EquityVolatility>
  </EquityVolatilities>
</TodaysMarket>
