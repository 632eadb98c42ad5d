"""`LatentJudge`: voting and ranking, written once over small backends."""
