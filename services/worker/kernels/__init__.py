"""Each op's reference, its fast versions, and the table that picks among them."""
