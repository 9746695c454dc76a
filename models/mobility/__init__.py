"""Mobility aggregates: who was in which area, who travelled between areas, and where each one lives."""

# The longest gap between two events whose distance counts as travelled.
MAX_STEP_GAP_S = 7 * 86_400
