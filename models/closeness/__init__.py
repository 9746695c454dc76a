"""How close each contact is to a subscriber."""
