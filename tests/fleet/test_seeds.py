from tests.support.fleets import running_fleet


def test_routers_with_one_random_seed_give_different_samples_until_their_count_is_deleted(checkpoint):
    def samples_of_a_new_router():
        router = fleet.start("router", "--random-seed", 7)
        router.wait_for(*members)
        return router.generate(input_ids=[5], sampling_params={"max_new_tokens": 20, "ignore_eos": True})["output_ids"]

    with running_fleet(checkpoint) as fleet:
        members = [fleet.start(role, "--skip-tokenizer-init") for role in ("worker", "detokenizer")]
        first = samples_of_a_new_router()
        assert samples_of_a_new_router() != first
        fleet.redis.client.delete("trunkline:1:seed:7")
        assert samples_of_a_new_router() == first
