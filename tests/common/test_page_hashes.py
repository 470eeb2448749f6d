from array import array

import pytest

from trunkline.common.images import PromptImage
from trunkline.common.page_hashes import page_hashes, root_hash


def hashes(tokens, salt=""):
    return page_hashes(root_hash(salt), array("i", tokens).tobytes(), 2)


def test_a_hash_names_its_whole_prefix_and_salt():
    first, second = hashes([1, 2, 3, 4, 5])
    assert hashes([1, 2, 9, 4])[0] == first
    assert second not in hashes([1, 2, 9, 4]) + hashes([9, 2, 3, 4]) + hashes([3, 4]) + hashes([1, 2, 3, 4], "salt")


def test_a_chain_can_be_continued():
    first, *rest = hashes([1, 2, 3, 4, 5, 6])
    assert page_hashes(first, array("i", [3, 4, 5, 6]).tobytes(), 2) == rest


@pytest.mark.parametrize("start", range(4, 8))
def test_an_image_changes_every_hash_from_its_first_token_on_however_few_are_in_that_page(start):
    ids, root, digest = array("i", [7] * 20).tobytes(), root_hash(""), bytes(32)
    variants = [PromptImage(start, 2, 3, digest), PromptImage(start, 3, 2, digest)]
    variants += [PromptImage(start, 2, 3, digest[:index] + b"x" + digest[index + 1 :]) for index in range(32)]
    chains = [page_hashes(root, ids, 4), *(page_hashes(root, ids, 4, [image]) for image in variants)]
    assert [len(set(page)) for page in zip(*chains, strict=True)] == [1] + [len(chains)] * 4
    for pages in range(1, 5):
        assert page_hashes(chains[1][pages - 1], ids[16 * pages :], 4, variants[:1], 4 * pages) == chains[1][pages:]
