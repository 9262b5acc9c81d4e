"""All the suites of `raddle bench`. `bench` has those of large, regular shapes, and this package those of servers."""

from raddle.cli import bench
from raddle.cli.suites import attention, delta, models, products, sizes

SUITES = {
    **bench.SUITES,
    "flash4": attention.flash4_cases,
    "flash4_backward": attention.flash4_backward_cases,
    "middling": products.middling_cases,
    "prefill": attention.prefill_cases,
    "caches": attention.cache_cases,
    "encoders": attention.encoder_cases,
    "latent": attention.latent_cases,
    "packed_delta": delta.packed_cases,
    "layers": models.layer_cases,
    "generate": models.generation_cases,
    "new_sizes": sizes.new_size_cases,
}
