"""Activity levels, forecasts, alerts and zones, after the DAZIO paper."""
