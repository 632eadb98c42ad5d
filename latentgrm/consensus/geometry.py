"""Pure functions of one group's unit vectors, of shape [answers, width]."""

import numpy as np

_SAME = 1e-6
"""A cosine distance below this is rounding. HDBSCAN divides by distances, and would cluster the noise."""


def first_copies(vectors: np.ndarray) -> np.ndarray:
    """For each row, the first row equal to it. Indexing by this gives copies exactly equal results."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), index) for index, row in enumerate(vectors)], dtype=int)


def cluster_labels(vectors: np.ndarray, min_cluster_size: int = 5, min_samples: int = 3) -> np.ndarray:
    """HDBSCAN on cosine distance. Noise is -1, as is all of a group too small to hold a cluster."""
    from sklearn.cluster import HDBSCAN

    if len(vectors) < max(min_cluster_size, min_samples):
        return np.full(len(vectors), -1)
    copies = first_copies(vectors)
    distances = np.maximum(1 - vectors @ vectors.T, _SAME)[np.ix_(copies, copies)]
    np.fill_diagonal(distances, 0)
    clusterer = HDBSCAN(
        min_cluster_size, min_samples, metric="precomputed", allow_single_cluster=True, copy=False
    )
    labels = clusterer.fit_predict(distances)
    np.maximum.at(labels, copies, labels.copy())  # HDBSCAN may leave one of two copies out.
    return labels[copies]


def largest_cluster(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A mask. Of equally large clusters, that which the whole group is closest to; if all is noise, all."""
    masks = [labels == label for label in np.unique(labels[labels >= 0])]
    support = vectors @ vectors.mean(axis=0)
    return max(masks, key=lambda mask: (mask.sum(), support[mask].sum()), default=labels < 0)


def mean_cosines(vectors: np.ndarray, voters: np.ndarray) -> np.ndarray:
    """Each answer's mean cosine to the voters other than itself. A lone voter has 1."""
    others = voters.sum() - voters
    total = vectors @ vectors[voters].sum(axis=0) - voters * (vectors**2).sum(axis=1)
    return np.where(others > 0, total / np.maximum(others, 1), 1.0)[first_copies(vectors)]


def distances_to(vectors: np.ndarray, point: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors - point, axis=1)


def pairwise_distances(vectors: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import pdist, squareform

    return squareform(pdist(vectors))


def weighted_mean(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.average(vectors, axis=0, weights=weights)


def medoid(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The answer with the least weighted distance to the rest. Squared distances would repeat the mean."""
    costs = pairwise_distances(vectors) @ weights
    return vectors[np.argmin(np.where(weights > 0, costs, np.inf))]


def geometric_median(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The point with the least weighted distance to the answers, by Weiszfeld's iteration."""
    point = weighted_mean(vectors, weights)
    for _ in range(500):
        previous, point = (
            point,
            weighted_mean(vectors, weights / np.maximum(distances_to(vectors, point), 1e-9)),
        )
        if np.linalg.norm(point - previous) < 1e-8:
            break
    return point


def outliers(vectors: np.ndarray, deviations: float) -> np.ndarray:
    """A mask of the answers whose mean distance to the rest is that many deviations above the average."""
    remoteness = pairwise_distances(vectors).mean(axis=1)
    return remoteness > remoteness.mean() + deviations * remoteness.std() + 1e-9
