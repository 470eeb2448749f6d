"""Each op: its shapes, its plain torch reference (which is also the CPU path), and a trial for fast versions."""
