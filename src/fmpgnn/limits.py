"""The stated limits of sizes, of the factorisations and of fractional powers."""

# Steps of any solver, and layers of a model.
MAX_STEPS = 10_000
MAX_LEVELS = 64
# Draws of dropout in one epoch.
MAX_SAMPLES = 64
MAX_CLASSES = 100_000
# Different texts in one column of a table.
MAX_CATEGORIES = 1_000
# Larger feature matrices that are mostly zero are never made dense on the CPU.
MAX_DENSE_ENTRIES = 2**27

# A dense float64 eigendecomposition of this side takes about 8 GiB.
MAX_DENSE_SIDE = 16_000
MAX_ITERATIVE_RANK = 1_000
# Smaller singular values count as zero. Rounding in the Gram matrix, or in float32 weights, reaches 1e-7,
# which a small exponent would blow up.
SMALLEST_SINGULAR_VALUE = 1e-6
# Powers of the smallest singular value stay far inside float32. No polynomial follows a negative power.
ALPHA_RANGE = {"svd": (-2.0, 16.0), "polynomial": (0.0, 16.0)}
