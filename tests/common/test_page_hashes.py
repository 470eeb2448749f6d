from array import array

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
