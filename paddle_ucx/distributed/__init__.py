"""Agreement among ranks, without collectives."""
