"""Choose among the samples for one prompt, with no labels."""

from latentgrm.consensus.baselines import BestOfN, Knockout
from latentgrm.consensus.embedding import Encoder
from latentgrm.consensus.joint import JointConsistency, Majority
from latentgrm.consensus.method import Group, Method, Selection
from latentgrm.consensus.radial import RadialConsensus
from latentgrm.consensus.semantic import SemanticVoting

__all__ = [
    "BestOfN",
    "Encoder",
    "Group",
    "JointConsistency",
    "Knockout",
    "Majority",
    "Method",
    "RadialConsensus",
    "Selection",
    "SemanticVoting",
]
