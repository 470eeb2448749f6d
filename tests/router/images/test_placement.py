import pytest

from trunkline.common.images import PromptImage
from trunkline.common.token_ids import pack_ids, unpack_ids
from trunkline.router.errors import RequestError
from trunkline.router.images.placement import place_images
from trunkline.router.images.types import LoadedImage

IMAGES = [LoadedImage(1, 2, b"a", b"file a"), LoadedImage(3, 1, b"b", b"file b")]
WHOLE = [1, 9, 9, 2, 9, 9, 9, 3]


def placed(ids):
    return place_images(pack_ids(ids), IMAGES, 9, "input_ids")


@pytest.mark.parametrize("ids", [[1, 9, 2, 9, 3], WHOLE])
def test_ids_have_one_token_for_each_image_or_all_of_them(ids):
    tokens = placed(ids)
    assert unpack_ids(tokens.ids) == WHOLE
    assert tokens.images == (PromptImage(1, 1, 2, b"a"), PromptImage(4, 3, 1, b"b"))


@pytest.mark.parametrize("ids", [[1], [9], [9, 1, 9, 1, 9], [9, 9, 9, 1, 9, 9]])
def test_ids_that_do_not_fit_the_images_are_refused(ids):
    with pytest.raises(RequestError, match="input_ids"):
        placed(ids)


def test_a_cut_never_divides_an_image():
    for start in range(8):
        for end in range(start, 9):
            tokens = placed([5, 9, 9]).cut(0, 1) + placed(WHOLE).cut(start, end)
            covered = [position for image in tokens.images for position in range(image.start, image.end)]
            assert covered == [position for position, token in enumerate(unpack_ids(tokens.ids)) if token == 9]
            inside = [name for name, first, last in ((b"a", 1, 3), (b"b", 4, 7)) if start <= first and last <= end]
            assert [image.digest for image in tokens.images] == list(tokens.files) == inside
