"""Published test scores, by task. docs/results.md gives their sources."""

# None where the best figures were chosen on test scores.
BEST_PUBLISHED = {
    "cora": (85.5, "GCNII"),
    "citeseer": (75.4, "GRAND"),
    "pubmed": (82.7, "GRAND"),
    "texas": None,
    "wisconsin": None,
    "film_lcc": (37.8, "FSGNN"),
    "chameleon_lcc": (80.3, "FaberNet"),
    "squirrel_lcc": (76.7, "FaberNet"),
    "minesweeper": (97.9, "a tuned GCN"),
    "tolokers": (86.2, "GRAMA"),
}
PAPERS = {
    "fmp-ode": {
        "cora": 83.6,
        "citeseer": 72.7,
        "pubmed": 79.6,
        "texas": 87.6,
        "wisconsin": 93.7,
        "cornell-legacy": 93.8,
        "cornell": None,
    },
    "fmp-mlp": {"cora": 82.2, "citeseer": 71.7, "pubmed": 79.4},
    "flode": {
        "chameleon_lcc": 77.98,
        "squirrel_lcc": 74.03,
        "film_lcc": 37.41,
        "chameleon_undirected_lcc": 73.60,
        "squirrel_undirected_lcc": 64.23,
        "film_undirected_lcc": 37.16,
        "cora_geom-gcn_lcc": 86.44,
        "citeseer_geom-gcn_lcc": 78.07,
        "pubmed_geom-gcn_lcc": 89.02,
        "minesweeper": 92.43,
        "tolokers": 84.17,
    },
}
