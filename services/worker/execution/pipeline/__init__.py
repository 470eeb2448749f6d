"""Pipeline parallelism on a rank: which layers its stage has, and how the stage runs a step."""
