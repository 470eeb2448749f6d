"""Settings of images in prompts."""

from dataclasses import dataclass

from trunkline.common.settings.option import option

_MOST_RESIZED = 2**25


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    max_images: int = option(500, "The most images in one prompt.", minimum=0, services=("router",))
    max_image_mib: int = option(32, "The largest image file.", minimum=1, maximum=36)
    max_image_pixels: int = option(2**26, "The most pixels that an image file may have.", minimum=1, is_size=True)
    image_min_area: int | None = option(
        None,
        "Smaller images are enlarged to this many pixels. By default, the model's processor decides.",
        minimum=1,
        maximum=_MOST_RESIZED,
        services=("tokenizer", "worker"),
        is_size=True,
    )
    image_max_area: int | None = option(
        None,
        "Larger images are shrunk to this many pixels. By default, the model's processor decides.",
        minimum=1,
        maximum=_MOST_RESIZED,
        services=("tokenizer", "worker"),
        is_size=True,
    )
    image_url_hosts: tuple[str, ...] = option(
        (),
        "The hosts from which image URLs are fetched: `HOST` for ports 80 and 443, or `HOST:PORT`. By default, images "
        "must be inline.",
        aliases=("--allowed-media-domains",),
        is_list=True,
    )
    image_cache_mib: int = option(
        256, "The resized images that a router keeps for workers to ask for.", minimum=0, services=("router",)
    )
